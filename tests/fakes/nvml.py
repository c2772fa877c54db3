"""Stands in for `pynvml.py` of nvidia-ml-py 13."""

from dataclasses import dataclass
from types import SimpleNamespace

GIB = 2**30


@dataclass
class Card:
    name: str = "NVIDIA A100-SXM4-80GB"
    free: int | None = 80 * GIB
    capability: tuple = (8, 0)
    uuid: str = ""
    slices: tuple = ()
    bus: str = ""


class NVMLError(Exception):
    pass


def pynvml(cards, *, driver=13000, error=None):
    for number, card in enumerate(cards):
        card.uuid = card.uuid or f"GPU-{number}{number}{number}a"
        card.bus = card.bus or f"00000000:{number:02X}:00.0"

    def start():
        if error:
            raise NVMLError(error)

    def memory(card):
        if card.free is None:
            raise NVMLError("Not Supported")
        return SimpleNamespace(free=card.free, total=80 * GIB)

    def mig_slice(card, place):
        if place >= len(card.slices):
            raise NVMLError("Not Found")
        return card.slices[place]

    return SimpleNamespace(
        NVMLError=NVMLError,
        nvmlInit=start,
        nvmlShutdown=lambda: None,
        nvmlSystemGetCudaDriverVersion_v2=lambda: driver,
        nvmlDeviceGetCount=lambda: len(cards),
        nvmlDeviceGetHandleByIndex=cards.__getitem__,
        nvmlDeviceGetName=lambda card: card.name,
        nvmlDeviceGetUUID=lambda card: card.uuid,
        nvmlDeviceGetPciInfo=lambda card: SimpleNamespace(busId=card.bus),
        nvmlDeviceGetCudaComputeCapability=lambda card: card.capability,
        nvmlDeviceGetMemoryInfo=memory,
        nvmlDeviceGetMigMode=lambda card: [int(bool(card.slices))] * 2,
        nvmlDeviceGetMaxMigDeviceCount=lambda card: 7,
        nvmlDeviceGetMigDeviceHandleByIndex=mig_slice,
    )
