from pathlib import Path

from placement.kernels import Program

SOURCE = Path(__file__).with_name("kernels.cu").read_text()


def new_program(**options):
    return Program(SOURCE, kernels=["scale<float>", "scale<__half>"], **options)
