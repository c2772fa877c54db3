"""Finds the places in a program's syntax that may concern CUDA. This module imports no torch.

Marking a place only adds a hook there, and the objects at run time decide the rest. So a needless
mark only costs time.
"""

from __future__ import annotations

import ast
import builtins
import re

from placement._redirect.rewrite import files, functions

DEVICE_PARAMETERS = frozenset({"device", "device_id", "device_map", "map_location", "device_type"})
KEYWORDS = DEVICE_PARAMETERS | {
    *("device_ids", "pin_memory", "pin_memory_device", "fused", "generator"),
}
METHODS = frozenset({"to", "cuda", "cpu", "type", "get_device", "numpy", "get_state"}) | {
    *("pin_memory", "is_pinned", "record_stream"),
}
WIDENING = frozenset({"double", "cdouble"})  # marked only where the device lacks float64
ATTRIBUTES = frozenset({"to", "cuda", "cpu", "is_cuda", "is_cpu", "device", "accelerator"}) | {
    *("next_functions", "device_type", "cufft_plan_cache", "cuda_stream"),
}
REPLACED_MODULES = ("torch.cuda.", "torch.accelerator.")
DRIVER_PREFIX = "_cuda_"  # of the names in `torch._C` that only a CUDA build has
DEVICE_FIELDS = frozenset({"type", "index"})
_FUNCTIONS = functions.last_names()
USING_CALLERS_FRAME = frozenset({"exec", "eval", "compile"})
# These compile a function for something other than torch, and would not know our names.
_OTHER_COMPILERS = frozenset({"jit", "njit", "vectorize", "guvectorize", "cfunc", "stencil"})
_TENSOR_TYPE = re.compile(r"(Half|BFloat16|Float|Double|Bool|Byte|Char|Short|Int|Long)Tensor")
_DTYPE = re.compile(r"(u?int|b?float|complex)\w*|half|double|long|short|bool")


def last_name(node: ast.AST) -> str:
    """Return an expression's last name: "f" for `f`, `torch.f` and `torch.f(...)`, or else ""."""
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", None) or getattr(node, "id", "")


def is_pytest_temporary(node: ast.AST) -> bool:
    """Return True for a temporary variable that pytest made in rewriting an `assert`."""
    return last_name(node).startswith("@py")


def is_compiled_by_another(node: ast.AST) -> bool:
    """Return True if the node has the decorator of another compiler, such as `numba.njit`."""
    return any(last_name(each) in _OTHER_COMPILERS for each in getattr(node, "decorator_list", ()))


def may_be_a_device(node: ast.AST) -> bool:
    """Return True if the expression looks like a device, by its name or a "cuda" or "nccl" text."""
    if isinstance(node, ast.JoinedStr) and node.values:
        return may_be_a_device(node.values[0])
    if isinstance(node, ast.Call) and last_name(node) == "str" and node.args:
        return may_be_a_device(node.args[0])
    name = last_name(node).lower()
    return _spells_cuda(node) or "device" in name or name == "dev"


def _spells_cuda(node: ast.AST) -> bool:
    """Return True if the expression may give a text that begins with "cuda" or "nccl"."""
    if isinstance(node, ast.JoinedStr):
        return any(map(_spells_cuda, node.values[:1]))
    if isinstance(node, ast.IfExp):
        return _spells_cuda(node.body) or _spells_cuda(node.orelse)
    text = node.value if isinstance(node, ast.Constant) else None
    return isinstance(text, str) and text.startswith(("cuda", "nccl"))


def is_a_plain_literal(node: ast.AST) -> bool:
    """Return True for a string literal, or a collection of them, that cannot be a device type."""
    if isinstance(node, (ast.Tuple, ast.List, ast.Set)):
        return all(map(is_a_plain_literal, node.elts))
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return is_text and not re.fullmatch(r"[a-z]{2,6}", node.value)  # type: ignore[attr-defined]


def may_move(call: ast.Call) -> bool:
    """Return False if this call of `to`, `type` or the like cannot move data, and needs no hook."""
    if last_name(call) == "numpy":
        return bool(call.keywords)  # force=True
    is_a_cast = last_name(call) in ("to", "type") and _only_casts(call)
    return not is_a_cast or files.rewriting.marks_dtypes


def may_ask_for_float64(call: ast.Call) -> bool:
    """Return True if the call may ask for float64 on a device that lacks it."""
    if not files.rewriting.marks_dtypes:
        return False
    names = (last_name(each) for each in call.args if not isinstance(each, ast.Call))
    is_given_one = any(re.search("dtype|double|float64|complex128", name) for name in names)
    is_from_data = last_name(call) in ("tensor", "as_tensor", "asarray")  # on the default device
    return is_given_one or is_from_data or any(keyword.arg == "dtype" for keyword in call.keywords)


def _only_casts(call: ast.Call) -> bool:
    """Return True if the call names a dtype and no device, as `x.to(torch.half)` does."""
    if any(keyword.arg in (None, "device") for keyword in call.keywords):
        return False
    if not call.args:
        return last_name(call) == "to"
    first = call.args[0]
    if not isinstance(first, ast.Attribute):
        return False
    is_torchs = last_name(first.value) == "torch"
    # An attribute called `dtype` may well hold `torch.cuda.FloatTensor`, which only `type` takes.
    return (
        bool(_DTYPE.fullmatch(first.attr))
        if is_torchs
        else (first.attr == "dtype" and last_name(call) == "to")
    )


def _names_a_tensor_type(node: ast.AST) -> bool:
    """Return True if the expression names a legacy tensor type, such as `FloatTensor`."""
    return bool(_TENSOR_TYPE.fullmatch(last_name(node)))


class Calls:
    """Decides which calls in one file need a hook."""

    def __init__(self, nodes: list[ast.AST]) -> None:
        """Collect the file's names for CUDA strings and redirected callables, subclasses too."""
        self._devices: set[str] = set()
        self._functions = set(_FUNCTIONS)
        self._constructors: set[ast.AST] = set()
        self._set_by_name: set[tuple[str, ...]] = set()  # (owner, name), as given to `setattr`
        for node in nodes:
            if isinstance(node, ast.alias) and node.name in _FUNCTIONS:
                self._functions.add(node.asname or node.name)
            elif isinstance(node, ast.Assign) and self.names_a_function(node.value):
                self._functions.update(filter(None, map(last_name, node.targets)))
            elif isinstance(node, ast.Assign) and _spells_cuda(node.value):
                self._devices.update(filter(None, map(last_name, node.targets)))
            elif isinstance(node, ast.Call) and last_name(node) == "setattr":
                self._set_by_name.add(tuple(last_name(each) or "?" for each in node.args[:2]))
            elif isinstance(node, ast.ClassDef) and any(map(self.names_a_function, node.bases)):
                self._functions.add(node.name)
                self._constructors.update(n for n in ast.walk(node) if last_name(n) == "__init__")

    def names_a_function(self, node: ast.AST) -> bool:
        """Return True if the expression names a redirected function or a legacy tensor type."""
        if isinstance(node, ast.IfExp):
            return self.names_a_function(node.body) or self.names_a_function(node.orelse)
        is_one = last_name(node) in self._functions or _names_a_tensor_type(node)
        return is_one and not isinstance(node, ast.Call)

    def needs_a_hook(self, call: ast.Call) -> bool:
        """Return True if the call may go to a redirected function, or pass a device."""
        name = last_name(call.func)
        if isinstance(call.func, ast.Name) and hasattr(builtins, name):
            if name == "getattr" and len(call.args) > 1:
                owner, attribute = call.args[:2]
                is_ours = getattr(attribute, "value", None) in ATTRIBUTES | METHODS
                is_wrapped = (last_name(owner), last_name(attribute)) in self._set_by_name
                is_torchs = is_wrapped or last_name(owner) in ("torch", "Tensor", "Module")
                return is_ours or is_torchs or may_be_a_device(attribute)
            is_a_type_test = name == "isinstance" and len(call.args) == 2
            kinds = ast.walk(call.args[1]) if is_a_type_test else ()
            return any(_names_a_tensor_type(each) or is_pytest_temporary(each) for each in kinds)
        return (
            name in self._functions
            or name.endswith(("DataParallel", "Tensor"))
            or is_pytest_temporary(call.func)
            or call in self._constructors
            or any(keyword.arg is None or keyword.arg in KEYWORDS for keyword in call.keywords)
            or any(may_be_a_device(each) or last_name(each) in self._devices for each in call.args)
            or any(each.arg == "backend" and may_be_a_device(each.value) for each in call.keywords)
            or may_ask_for_float64(call)
            or (name == "partial" and any(map(self.names_a_function, call.args)))
        )
