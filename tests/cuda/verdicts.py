"""What a device says to torch's own operator samples, some of them spoilt on purpose.

python -m tests.cuda.verdicts FILE [OPERATOR ...]    writes {operator: {case: verdict}} as JSON

It runs on whatever accelerator torch has: the CUDA build over the stand-in driver, or the
simulator. A child does the work, since the stand-in's noise can crash an operator.
"""

import itertools
import json
import multiprocessing
import re
import resource
import signal
import sys
import warnings
from contextlib import suppress
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

# With no device in sight the samples are the same everywhere, and the runtime is not started.
with (
    torch.backends.__allow_nonbracketed_mutation(),
    mock.patch("torch.cuda.is_available", return_value=False),
):
    from torch.testing._internal.common_methods_invocations import UnaryUfuncInfo, op_db

KINDS_OF_SAMPLE, MOST_SAMPLES = 10, 120
# Any other error may be the stand-in's own: it has no solvers, and its results are noise.
REFUSALS = re.compile(
    r"same device|on cpu|on the CPU|on device|CPU tensor|CUDA tensor|to be on|DeviceType|same type"
    r"|Could not run|not implemented for|deterministic implementation|not supported on CUDA"
    r"|should be the same|is_cuda|is_cpu|device meta|expected (\w+ )?device|get_device|Device, but",
    re.IGNORECASE,
)
OPERATORS = {
    ".".join(filter(None, [op.name, op.variant_test_name])): op
    for op in op_db
    if op.supports_dtype(torch.float32, "cpu") and not op.name.startswith("jiterator")
    if not isinstance(op, UnaryUfuncInfo)  # one tensor cannot be on two devices
}
del OPERATORS["to"]  # its samples name devices


def is_tensor(value):
    return isinstance(value, torch.Tensor)


@mock.patch("torch.cuda.is_available", lambda: False)
def samples_of(op):
    """One of each kind, so that rare arguments are reached without running hundreds."""

    def kind(value):
        if is_tensor(value):
            return value.dtype, value.dim() == 0
        return value if isinstance(value, (bool, str, type(None))) else None

    kinds = {}
    torch.manual_seed(0)
    for sample in itertools.islice(op.sample_inputs("cpu", torch.float32), MOST_SAMPLES):
        values, layout = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        tensors = list(filter(is_tensor, values))
        if all(tensor.layout is torch.strided and tensor.numel() for tensor in tensors):
            kinds.setdefault((*map(kind, values), *sample.kwargs), (values, layout))
    return list(kinds.values())[:KINDS_OF_SAMPLE]


def cases_of(op):
    """Each is a name, a function, its arguments, and the place of the one that stays behind."""

    def deterministically(*args, **kwargs):
        def leaf(value):
            is_leaf = is_tensor(value) and value.is_floating_point() and op.supports_autograd
            return value.requires_grad_() if is_leaf else value

        torch.use_deterministic_algorithms(True)
        try:
            results = tree_leaves(op.op(tree_map(leaf, args[0]), *args[1:], **kwargs))
            for result in [each for each in results if is_tensor(each) and each.requires_grad][:1]:
                result.backward(torch.ones_like(result))
        finally:
            torch.use_deterministic_algorithms(False)

    for number, (values, layout) in enumerate(samples_of(op)):
        yield f"{number} plain", op.op, values, layout, None
        yield f"{number} deterministic", deterministically, values, layout, None
        places = [place for place, value in enumerate(values) if is_tensor(value)]
        variants = {"": op.op, " in place": op.inplace_variant}
        for place, (variant, function) in itertools.product(places[:6], variants.items()):
            if function and len(places) > 1:
                yield f"{number} cpu {place}{variant}", function, values, layout, place
                scalar = [*values[:place], values[place].flatten()[0], *values[place + 1 :]]
                yield f"{number} scalar {place}{variant}", function, scalar, layout, place


def arguments_on(device, values, layout, left_behind):
    def moved(place, value):
        if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
            return device
        if not is_tensor(value):
            return value
        return value.to("cpu" if place == left_behind else device, copy=True)

    return tree_unflatten(list(itertools.starmap(moved, enumerate(values))), layout)


def verdict_on(device, function, args, kwargs):
    """One of "passes", "waits", "raises: ..." and "unknown: ...". Only CUDA can tell of waits."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
        try:
            function(*args, **kwargs)
        except Exception as error:
            text = " ".join(str(error).split())[:160]
            return f"{'raises' if REFUSALS.search(text) else 'unknown'}: {text}"
    has_waited = any("called a synchronizing" in str(each.message) for each in said)
    return "waits" if has_waited else "passes"


def examine(names, results):
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (6 * 2**30, 6 * 2**30))  # sizes can be noise too
    torch.backends.cudnn.enabled = False  # the stand-in has none
    device = torch.accelerator.current_accelerator().type
    for name in names:
        signal.alarm(60)
        results.send((name, "ending", "unknown: it crashed"))
        for case, function, values, layout, left_behind in cases_of(OPERATORS[name]):
            if verdict_on("cpu", function, *arguments_on("cpu", values, layout, None)) == "passes":
                given = arguments_on(device, values, layout, left_behind)
                results.send((name, case, verdict_on(device, function, *given)))
        results.send((name, "ending", "passes"))


def verdicts_of(names):
    found = {}
    while left := [name for name in names if name not in found]:
        reader, writer = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=examine, args=(left, writer))
        child.start()
        writer.close()
        found[left[0]] = {"ending": "unknown: it crashed"}
        with suppress(EOFError):
            while True:
                name, case, verdict = reader.recv()
                found.setdefault(name, {})[case] = verdict
        child.join()
    return found


if __name__ == "__main__":
    torch.use_deterministic_algorithms(False)  # it imports much, which the children then share
    with open(sys.argv[1], "w") as file:
        json.dump(verdicts_of(sys.argv[2:] or OPERATORS), file, indent=1)
