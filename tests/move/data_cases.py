"""Kinds of data. A case returns an object, how to list its tensors, and what else must last."""

import collections
import collections.abc
import dataclasses
import types
import typing

import pytest
import torch
from torch import nn

from tests.support import numbers

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def values(mapping):
    return list(mapping.values())


def just_x(holder):
    return [holder.x]


def nothing(_):
    return None


@case
def tensor():
    return numbers(), lambda t: [t], nothing


@case
def every_dtype_and_shape():
    dtypes = (torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.complex64)
    return [*(numbers().to(d) for d in dtypes), torch.tensor(2.0), torch.empty(0, 4)], list, len


@case
def views():
    base = numbers(4, 4)
    return [base, base[1], base.t(), base[:, ::2], base[0].expand(5, 4)], list, len


@case
def sparse():
    return [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()], list, lambda o: o[1].layout


@case
def tensor_subclass():
    class Pixels(torch.Tensor):
        pass

    pixels = numbers().as_subclass(Pixels)
    pixels.colours = "RGB"
    return [pixels], list, lambda o: (type(o[0]), o[0].colours)


@case
def needs_gradients():
    both = [nn.Parameter(numbers()), numbers().requires_grad_() * 2]
    return both, list, lambda o: [t.requires_grad for t in o]


@case
def nested_builtins():
    batch = {"z": [numbers(), numbers()], "a": ({"boxes": numbers(2, 4), "id": 7},), 3: None}
    return (
        batch,
        lambda o: [*o["z"], o["a"][0]["boxes"]],
        lambda o: (list(o), type(o["a"]), o["a"][0]["id"]),
    )


@case
def named_tuple():
    class Pair(typing.NamedTuple):
        x: torch.Tensor
        name: str

    return Pair(numbers(), "a"), just_x, lambda o: o.name


@case
def struct_sequence():
    return numbers(2, 3).max(dim=1), lambda o: [o.values, o.indices], nothing


@case
def default_dict():
    return collections.defaultdict(list, x=numbers()), values, lambda o: o.default_factory


@case
def ordered_dict():
    ordered = collections.OrderedDict(z=numbers(), a=numbers())
    ordered.move_to_end("z")
    return ordered, values, list


@case
def user_dict_and_list():
    both = collections.UserDict(x=collections.UserList([numbers()]))
    return both, lambda o: list(o["x"]), lambda o: type(o["x"])


@case
def chain_map():
    return collections.ChainMap({"x": numbers()}, {"y": numbers()}), values, lambda o: len(o.maps)


@case
def mapping_proxy():
    return types.MappingProxyType({"x": numbers()}), values, list


@case
def dict_values():
    return {"x": numbers()}.values(), list, len


@case
def dict_items():
    return {"x": numbers(), "y": [numbers()]}.items(), lambda o: [dict(o)["x"], *dict(o)["y"]], len


@case
def bounded_deque():
    return collections.deque([numbers(), numbers()], maxlen=4), list, lambda o: o.maxlen


@case
def sets():
    return (
        [{numbers(), numbers()}, frozenset([numbers()])],
        lambda o: [*o[0], *o[1]],
        lambda o: list(map(type, o)),
    )


@case
def namespace():
    return types.SimpleNamespace(x=numbers(), n=2), just_x, lambda o: o.n


@case
def dict_subclass_with_its_own_constructor():
    class Batch(dict):
        def __init__(self, split, items):
            super().__init__(items)
            self.split, self.weights = split, numbers()

    return Batch("train", {"x": numbers()}), lambda o: [o["x"], o.weights], lambda o: o.split


@case
def dict_with_getattr():
    class Dotted(dict):
        __getattr__ = dict.__getitem__

    return Dotted(x=numbers()), just_x, list


@case
def dict_that_is_its_own_attributes():
    class Dotted(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    return Dotted(x=numbers()), lambda o: [o.x, o["x"]], lambda o: vars(o) is o


@case
def read_only_dict():
    class Frozen(dict):
        __setitem__ = __setattr__ = None

    return Frozen(x=numbers()), values, list


@case
def list_subclass():
    class Frames(list):
        pass

    frames = Frames([numbers()])
    frames.fps = 25
    return frames, list, lambda o: o.fps


@case
def list_subclass_with_slots():
    class Frames(list):
        __slots__ = ("__dict__", "in_a_slot")

    frames = Frames([numbers()])
    frames.in_a_slot, frames.in_the_dict = numbers(), numbers()
    return frames, lambda o: [*o, o.in_a_slot, o.in_the_dict], len


@case
def tuple_subclass():
    class Stereo(tuple):
        def __new__(cls, left, right):
            return super().__new__(cls, (left, right))

    stereo = Stereo(numbers(), numbers())
    stereo.baseline = (numbers(),)
    return stereo, lambda o: [*o, *o.baseline], len


@case
def string_subclass():
    class Token(str):
        pass

    token = Token("hi")
    token.x = numbers()
    return token, just_x, str


@case
def abstract_mapping():
    class Row(collections.abc.Mapping):
        def __init__(self, names, columns):
            self._cells = dict(zip(names, columns, strict=True))

        def __getitem__(self, name):
            return self._cells[name]

        def __iter__(self):
            return iter(self._cells)

        def __len__(self):
            return len(self._cells)

    return Row(["x"], [numbers()]), values, list


def _dataclass(**options):
    record = dataclasses.make_dataclass("Record", ["x", "names"], **options)
    return record(numbers(), ["a"]), just_x, lambda o: list(o.names)


CASES["dataclass"] = _dataclass
CASES["frozen_dataclass"] = lambda: _dataclass(frozen=True)
CASES["slotted_dataclass"] = lambda: _dataclass(frozen=True, slots=True)


@case
def dataclass_with_post_init():
    @dataclasses.dataclass
    class Record:
        x: torch.Tensor
        offset: dataclasses.InitVar[int]
        mask: torch.Tensor = dataclasses.field(init=False)
        step: int = 0

        def __post_init__(self, offset):
            self.step += offset
            self.mask, self.undeclared = self.x > 1, self.x + 1

    return Record(numbers(), 5), lambda o: [o.x, o.mask, o.undeclared], lambda o: o.step


@case
def attrs_class():
    record = pytest.importorskip("attrs").make_class("Record", ["x", "n"], slots=True, frozen=True)
    return record(numbers(), 2), just_x, lambda o: o.n


@case
def pydantic_model():
    pydantic = pytest.importorskip("pydantic")

    class Record(pydantic.BaseModel, arbitrary_types_allowed=True, frozen=True, extra="allow"):
        x: torch.Tensor
        n: int = 1
        _private: torch.Tensor = pydantic.PrivateAttr(default_factory=numbers)

    record = Record(x=numbers(), bonus=numbers())
    return record, lambda o: [o.x, o.bonus, o._private], lambda o: (o.n, set(o.model_fields_set))


@case
def plain_object_with_slots_and_a_bound_method():
    class Base:
        __slots__ = ("__hidden", "unset")

        def __init__(self):
            self.__hidden = numbers()

        def hidden(self):
            return self.__hidden

    class Sample(Base):
        def __init__(self):
            super().__init__()
            self.x, self.callback = numbers(), self.hidden

    return Sample(), lambda o: [o.x, o.hidden(), o.callback()], lambda o: hasattr(o, "unset")


@case
def packed_sequence():
    packed = nn.utils.rnn.pack_sequence([numbers(2, 3), numbers(4, 3)], enforce_sorted=False)
    return (
        packed,
        lambda o: [o.data, o.sorted_indices, o.unsorted_indices],
        lambda o: o.batch_sizes.device,
    )


@case
def state_dict():
    return nn.BatchNorm1d(2).state_dict(), values, lambda o: dict(o._metadata)


@case
def distribution():
    d = torch.distributions
    shifted = d.TransformedDistribution(
        d.Normal(numbers(), numbers()), d.AffineTransform(numbers(), 2)
    )
    return (
        shifted,
        lambda o: [o.base_dist.loc, o.base_dist.scale, o.transforms[0].loc],
        lambda o: o.batch_shape,
    )


@case
def batch_encoding():
    items = {"input_ids": numbers(1, 3).long(), "task": "ner", "spans": [numbers()]}
    encoding = pytest.importorskip("transformers").BatchEncoding(items, n_sequences=1)
    return encoding, lambda o: [o["input_ids"], *o["spans"]], lambda o: (o["task"], o.n_sequences)


@case
def batch_feature():
    items = {"pixel_values": numbers(1, 3), "crops": [numbers(), numbers()]}
    feature = pytest.importorskip("transformers").BatchFeature(items)
    return feature, lambda o: [o["pixel_values"], *o["crops"]], list


@case
def model_output():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    output = outputs.CausalLMOutput(logits=numbers(), hidden_states=(numbers(), numbers()))
    return (
        output,
        lambda o: [o.logits, o["logits"], o[0], *o.hidden_states],
        lambda o: (list(o), o.loss),
    )


@case
def key_value_cache():
    cache = pytest.importorskip("transformers").DynamicCache()
    cache.update(numbers(1, 2, 3, 4), numbers(1, 2, 3, 4), 0)

    def state(cache):
        return cache.get_seq_length(), cache.layers[0].device == cache.layers[0].keys.device

    return cache, lambda o: [o.layers[0].keys, o.layers[0].values], state


@case
def tensor_dict():
    items = {"obs": numbers(2, 3), "next": {"obs": numbers(2, 3)}, "empty": {}}
    locked = pytest.importorskip("tensordict").TensorDict(items, [2], device="cpu").lock_()

    def state(o):
        return o.batch_size, o.is_locked, o.device == o["empty"].device == o["obs"].device

    return locked, lambda o: [o["obs"], o["next", "obs"]], state


@case
def tensor_class():
    @pytest.importorskip("tensordict").tensorclass
    class Step:
        x: torch.Tensor
        name: str

    step = Step(numbers(2, 3), "a", batch_size=[2], device="cpu")
    return step, just_x, lambda o: (o.name, o.device == o.x.device)


def graph():
    data = pytest.importorskip("torch_geometric.data")
    return data.Data(x=numbers(3, 2), edge_index=torch.tensor([[0, 1], [1, 2]]), name="g")


@case
def pyg_graph():
    return graph(), lambda o: [o.x, o.edge_index], lambda o: (o.name, o._store._parent() is o)


@case
def pyg_batch():
    batch = pytest.importorskip("torch_geometric.data").Batch.from_data_list([graph(), graph()])
    return batch, lambda o: [o.x, o.batch, o.ptr], lambda o: o.num_graphs


@case
def pyg_heterogeneous_graph():
    data = pytest.importorskip("torch_geometric.data").HeteroData()
    data["user"].x, data["film"].num_nodes = numbers(3, 2), 4
    data["user", "likes", "film"].edge_index = torch.tensor([[0], [1]])

    def state(o):
        return o["likes"].size(), all(store._parent() is o for store in o.stores)

    return data, lambda o: [o["user"].x, o["likes"].edge_index], state
