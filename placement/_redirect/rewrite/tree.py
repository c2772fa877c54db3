"""Rewrites the marked places of a syntax tree. This module imports no torch.

The program's own frame still reads each attribute and makes each call, at the same line, so errors,
warnings, `super()` and `locals()` are as they were. The hooks only change what it acts on:

    x.is_cuda          read_attribute(x, "is_cuda").is_cuda
    d.type, str(d)     read_device_field(d).type, str(as_cuda_device(d))
    f(a, device=d)     callee(f)(a, device=d)
    x.to(d)            receiver(x, "to").to(d)
    exec(text)         prepare_call(exec, text)()

So a call of the program's own function has no frame of ours in between, in Python or in C.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from placement._redirect.rewrite import comparisons, files, marks, reads, texts
from placement._redirect.rewrite.names import builtin_name

_NEVER_RUN_AS_WRITTEN = ("annotation", "returns", "pattern", "type_params")
_EVER_MARKED = (
    *(ast.Attribute, ast.Call, ast.Compare, ast.JoinedStr, ast.BinOp, ast.Name),
    *(ast.Import, ast.ImportFrom, ast.Match, ast.withitem),
)
_TAKING_A_VALUE = (ast.Call, ast.keyword, ast.Assign, ast.IfExp, ast.Return, ast.Dict)


class _Place(NamedTuple):
    """A node, with its position in its parent."""

    node: Any
    parent: Any
    field: str
    position: int | None

    def replace(self, *nodes: ast.AST) -> None:
        """Replace this node in its parent with the given nodes."""
        if self.position is None:
            setattr(self.parent, self.field, *nodes)
        else:
            getattr(self.parent, self.field)[self.position : self.position + 1] = nodes


def rewrite(tree: ast.AST) -> bool:
    """Insert hooks that redirect CUDA into a syntax tree, in place, and return True if it got any.

    The hooks for a lazy device's steps are inserted too, where needed, but do not count.
    """
    places, has_changed = list(_walk_places(tree)), False
    nodes = [place.node for place in places]
    calls, types = marks.Calls(nodes), comparisons.DeviceTypes(nodes)
    # All is decided on the syntax as it was written, and then changed from the leaves up.
    marked = (place for place in places if isinstance(place.node, _EVER_MARKED))
    changes = [(place, _transform_for(place, calls, types)) for place in marked]
    converters = {x for n in nodes if isinstance(n, ast.Call) for x in texts.converters_in(n)}
    for place, change in reversed(changes):
        change = _wrap_converter if place.node in converters else change
        if change:
            place.replace(*(_copy_location(node, place.node) for node in change(place.node)))
            has_changed = True
    if files.rewriting.marks_steps:
        _insert_step_hooks(tree)
    return has_changed


def _insert_step_hooks(tree: ast.AST) -> None:
    """Insert hooks that run a lazy device's graph before host reads and `backward()`, in place."""
    called: set[ast.AST] = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for place in reversed(list(_walk_places(tree))):
        if hook := reads.hook_for(place.node, place.parent, place.field, called):
            place.replace(
                ast.fix_missing_locations(
                    ast.copy_location(_hook_call(hook, place.node), place.node)
                )
            )


def _walk_places(tree: ast.AST) -> Iterator[_Place]:
    """Yield each node with its position, breadth first.

    Annotations, `match` patterns and functions for other compilers are left out.
    """
    parents = [tree]
    for parent in parents:
        for field, value in ast.iter_fields(parent):
            children = enumerate(value) if isinstance(value, list) else [(None, value)]
            for position, node in () if field in _NEVER_RUN_AS_WRITTEN else children:
                if isinstance(node, ast.AST) and not marks.is_compiled_by_another(node):
                    parents.append(node)
                    yield _Place(node, parent, field, position)


def _transform_for(place: _Place, calls: marks.Calls, types: comparisons.DeviceTypes) -> Any:
    """Return the function that inserts this node's hook, or None if it needs no hook."""
    node, name = place.node, marks.last_name(place.node)
    if test := types.test_in(node):
        return partial(_wrap_type_test, test)
    if isinstance(node, ast.Match):
        return partial(_wrap_match_subject, names) if (names := types.case_strings(node)) else None
    if isinstance(node, ast.Compare):
        return _wrap_operands if comparisons.may_compare_devices(node) else None
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        return _rebind_imports if any(_cuda_imports(node)) else None
    if isinstance(node, ast.withitem):
        return _wrap_with_item if marks.may_be_a_device(node.context_expr) else None
    if place.field != "format_spec" and texts.named_value(node):
        return _wrap_named_value
    if texts.fills_a_naming_template(node):
        return _wrap_template_values
    if place.field != "func" and texts.is_a_naming_method(node):
        return _wrap_converter
    if isinstance(node, ast.Call):
        return _transform_for_a_call(node, calls)
    if place.field == "decorator_list":
        return _wrap_decorator if calls.names_a_function(node) else None
    is_read = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
    if not is_read or (place.field == "func" and not name.startswith(marks.DRIVER_PREFIX)):
        return None
    if name in marks.DEVICE_FIELDS:
        others = place.parent.comparators if isinstance(place.parent, ast.Compare) else ()
        return None if others and all(map(marks.is_a_plain_literal, others)) else _wrap_device_field
    if name == "cuda" and marks.last_name(node.value) == "backends":
        return None
    if name in ("to", "cpu"):  # a method that is not called here is handed on, or kept
        return _wrap_attribute if isinstance(place.parent, _TAKING_A_VALUE) else None
    return (
        _wrap_attribute
        if name in marks.ATTRIBUTES or name.startswith(marks.DRIVER_PREFIX)
        else None
    )


def _transform_for_a_call(call: ast.Call, calls: marks.Calls) -> Any:
    """Return the function that inserts this call's hook, or None if it needs no hook."""
    name, is_a_method = marks.last_name(call.func), isinstance(call.func, ast.Attribute)
    if isinstance(call.func, ast.Call):
        name = ""
    if is_a_method and name in marks.METHODS and not _is_torchs_get_device(call):
        return _wrap_receiver if marks.may_move(call) else None
    if is_a_method and name in marks.WIDENING and files.rewriting.marks_dtypes:
        return _wrap_receiver
    if name in marks.USING_CALLERS_FRAME and not is_a_method:
        return _wrap_exec
    if calls.needs_a_hook(call):
        # torch.compile cannot look at a tensor's method, only at the tensor.
        may_be_a_tensors = name.startswith("new") or marks.may_ask_for_float64(call)
        return _wrap_receiver if is_a_method and may_be_a_tensors else _wrap_callee
    return None


def _is_torchs_get_device(call: Any) -> bool:
    """Return True for `torch.get_device(x)`, a function that has the name of a tensor's method."""
    is_unbound = marks.last_name(call.func.value) == "Tensor"
    return call.func.attr == "get_device" and bool(call.args) and not is_unbound


def _hook_call(name: str, *arguments: Any, keywords: Any = ()) -> ast.Call:
    """Build the syntax for a call of the named hook."""
    nodes: Any = [each if isinstance(each, ast.AST) else ast.Constant(each) for each in arguments]
    return ast.Call(_hook_name(name), nodes, list(keywords))


def _hook_name(name: str) -> ast.Name:
    """Build the syntax that reads the named hook from the builtins."""
    return ast.Name(builtin_name(name), ast.Load())


def _wrap_callee(node: ast.Call) -> list[ast.AST]:
    """Rewrite `f(...)` as `callee(f)(...)`."""
    method = node.func
    node.func = _hook_call("callee", method)
    if isinstance(method, ast.Attribute) and method.lineno != method.end_lineno:
        # Python reports such a call from the method's name on, but now it sees no method.
        node.lineno = method.end_lineno or node.lineno
        node.col_offset = max((method.end_col_offset or 0) - len(method.attr), 0)
    return [node]


def _wrap_exec(node: ast.Call) -> list[ast.AST]:
    """Rewrite `exec(text)` as `prepare_call(exec, text)()`, and likewise `eval` and `compile`."""
    return [
        ast.Call(_hook_call("prepare_call", node.func, *node.args, keywords=node.keywords), [], [])
    ]


def _wrap_receiver(node: Any) -> list[ast.AST]:
    """Rewrite `x.to(...)` as `receiver(x, "to").to(...)`, for any method."""
    node.func.value = _hook_call("receiver", node.func.value, node.func.attr)
    return [node]


def _wrap_type_test(test: comparisons.Test, node: Any) -> list[ast.AST]:
    """Rewrite a comparison of a device's type or string as a call of the `compare` hook."""
    is_a_call = isinstance(node, ast.Call)
    operands = (node.func.value, *node.args) if is_a_call else (node.left, *node.comparators)
    return [_hook_call("compare", *operands, *test)]


def _wrap_match_subject(names: list[str], node: ast.Match) -> list[ast.AST]:
    """Rewrite `match x` as `match match_subject(x, *names)`."""
    node.subject = _copy_location(_hook_call("match_subject", node.subject, *names), node.subject)
    return [node]


def _wrap_operands(node: ast.Compare) -> list[ast.AST]:
    """Rewrite `a == b` as `comparable(a) == comparable(b)`, and likewise `!=`."""
    node.left = _hook_call_if_a_device("comparable", node.left)
    node.comparators = [_hook_call_if_a_device("comparable", each) for each in node.comparators]
    return [node]


def _wrap_decorator(node: ast.expr) -> list[ast.AST]:
    """Rewrite `@f` as `@decorator(f)`."""
    return [_hook_call("decorator", node)]


def _wrap_attribute(node: ast.Attribute) -> list[ast.AST]:
    """Rewrite `x.name` as `read_attribute(x, "name").name`."""
    node.value = _hook_call("read_attribute", node.value, node.attr)
    return [node]


def _wrap_device_field(node: ast.Attribute) -> list[ast.AST]:
    """Rewrite `d.type` as `read_device_field(d).type`, and likewise `d.index`."""
    node.value = _hook_call_if_a_device("read_device_field", node.value)
    return [node]


def _wrap_named_value(node: ast.AST) -> list[ast.AST]:
    """Rewrite `str(d)` as `str(as_cuda_device(d))`, and likewise `f"{d}"` and `repr(d)`."""
    if (slot := texts.named_value(node)) is not None:
        holder, key = slot
        slots: Any = holder if isinstance(holder, list) else vars(holder)
        slots[key] = _copy_location(
            _hook_call_if_a_device("as_cuda_device", slots[key]), slots[key]
        )
    return [node]


def _wrap_template_values(node: Any) -> list[ast.AST]:
    """Rewrite `"%s" % d` as `"%s" % named(d)`, and likewise each argument of `"{}".format`."""

    def wrap(value: ast.expr) -> Any:
        return _copy_location(_hook_call("named", value), value)

    if isinstance(node, ast.BinOp):
        node.right = wrap(node.right)
        return [node]
    node.args = [each if isinstance(each, ast.Starred) else wrap(each) for each in node.args]
    for each in (*node.args, *node.keywords):
        if isinstance(each, (ast.Starred, ast.keyword)):
            each.value = wrap(each.value)
    return [node]


def _wrap_converter(node: ast.expr) -> list[ast.AST]:
    """Rewrite the `f` in `map(f, ...)` as `converter(f)`, where it may name a device."""
    return [_hook_call("converter", node)]


def _hook_call_if_a_device(hook: str, value: ast.expr) -> ast.expr:
    """Build the syntax that passes a value through a hook that only changes devices.

    Such places are common in hot loops. A variable can be read twice, so its type is tested inline,
    which saves the call.
    """
    if not isinstance(value, ast.Name):
        return _hook_call(hook, value)
    test = ast.Compare(_hook_call("class_of", value), [ast.Is()], [_hook_name("device_class")])
    return ast.IfExp(test, _hook_call(hook, value), value)


def _wrap_with_item(node: ast.withitem) -> list[ast.AST]:
    """Rewrite `with d:` as `with context_device(d):`."""
    node.context_expr = _copy_location(
        _hook_call("context_device", node.context_expr), node.context_expr
    )
    return [node]


def _cuda_imports(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
    """Yield (variable, dotted path) for each import from `torch.cuda` or `torch.accelerator`."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            variable, path = alias.asname, alias.name
        else:
            variable, path = alias.asname or alias.name, f"{node.module}.{alias.name}"
        if (
            variable
            and f"{path}.".startswith(marks.REPLACED_MODULES)
            and not getattr(node, "level", 0)
        ):
            yield variable, path


def _rebind_imports(node: ast.Import | ast.ImportFrom) -> list[ast.AST]:
    """Follow an import from `torch.cuda` with statements that rebind its names to stand-ins."""
    return [
        node,
        *(
            ast.Expr(_hook_call("import_all", path.removesuffix(".*")))
            if variable == "*"
            else ast.Assign([ast.Name(variable, ast.Store())], _hook_call("import_stand_in", path))
            for variable, path in _cuda_imports(node)
        ),
    ]


def _copy_location(new: Any, old: Any) -> Any:
    """Give the new nodes in `new` the source position of `old`, and return `new`."""
    place = {name: getattr(old, name, None) for name in ast.expr._attributes}
    method = getattr(old, "func", None)
    nodes = [new]
    for node in nodes:
        is_new = not hasattr(node, "lineno")
        if is_new and node._attributes:
            vars(node).update(place)
        if is_new or node is old or node is method:
            nodes += ast.iter_child_nodes(node)
    return new
