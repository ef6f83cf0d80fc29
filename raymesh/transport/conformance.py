"""The tests that every back end passes. They need pytest and hypothesis, and no Ray.

class TestMine(Conformance):
    transport = Mine
"""

import contextlib
import functools
import random
import time
import types
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from raymesh._memory.addresses import start_of
from raymesh.errors import ConfigError, MemberLostError
from raymesh.transport import _registry
from raymesh.transport._harness import PATIENCE, Remote, echo, start_endpoint, stop_endpoint
from raymesh.transport._interface import Host, Transport

__all__ = ["Conformance"]

_MIB = 1024 * 1024
_DTYPES = sorted(
    {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    - {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4},
    key=str,
)


def _noise(dtype: torch.dtype, *shape: int, device: str = "cpu") -> torch.Tensor:
    top = 2 if dtype == torch.bool else 256
    size = torch.Size(shape).numel() * dtype.itemsize
    raw = torch.randint(top, (size + dtype.itemsize,), dtype=torch.uint8, device=device)
    with warnings.catch_warnings(action="ignore"):  # Some dtypes are experimental.
        return raw.view(dtype)[1:].view(shape)


@st.composite
def _tensors(draw: st.DrawFn, device: str) -> torch.Tensor:
    shape = draw(st.lists(st.integers(0, 7), max_size=4))
    tensor = _noise(draw(st.sampled_from(_DTYPES)), *shape, device=device)
    tensor = tensor[
        tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)
    ]
    if draw(st.booleans()):
        tensor = tensor.expand(2, *tensor.shape)
    return tensor.permute(tuple(draw(st.permutations(range(tensor.dim())))))


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.itemsize > 8:
        tensor = torch.view_as_real(tensor)
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))


def _assert_same(got: Any, sent: Any) -> None:
    assert type(got) is type(sent)
    if isinstance(sent, torch.Tensor):
        facts = [(t.dtype, t.shape, t.layout, t.device.type, t.requires_grad) for t in (got, sent)]
        assert facts[0] == facts[1]
        if sent.layout != torch.strided:
            got, sent = got.to_dense(), sent.to_dense()
        assert torch.equal(_bits(got), _bits(sent))
    elif isinstance(sent, numpy.ndarray):
        assert got.dtype == sent.dtype and got.flags.writeable
        numpy.testing.assert_array_equal(got, sent, strict=True)
    elif isinstance(sent, types.SimpleNamespace):
        _assert_same(vars(got), vars(sent))
    elif isinstance(sent, dict):
        _assert_same(list(got.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        for ours, theirs in zip(got, sent, strict=True):
            _assert_same(ours, theirs)
    else:
        assert got == sent


def _count_changed(endpoint: Any, peer: Any) -> int:
    changed = 0
    while (value := endpoint.recv(peer).result(PATIENCE)) is not None:
        changed += bool(value.any())
    return changed


class _EchoPair:
    """An endpoint in this process, and one in a child that sends back what it gets."""

    def __init__(self, transport: type[Transport], device: str) -> None:
        self.name = transport.name
        self.here = start_endpoint(device)
        gpu = int(device == "cuda" and torch.cuda.device_count() > 1)
        self._spawn = functools.partial(Remote, transport, device=device, gpu=gpu)
        self.there = self._spawn()

    def replace_child(self) -> None:
        self.there.kill()
        self.there = self._spawn()

    def echo(self, count: int = 1) -> None:
        self.there.start(echo, self.here.local.address, self.name, count)

    def send(self, value: Any) -> Any:
        return self.here.send(value, self.there.address, transport=self.name)

    def recv(self, into: Any = None) -> Any:
        return self.here.recv(self.there.address, into=into)

    def round_trip(self, value: Any, into: Any = None) -> Any:
        self.echo()
        reply = self.recv(into)
        self.send(value).result(PATIENCE)
        self.there.result()
        return reply.result(PATIENCE)


class Conformance:
    """Subclass this in a test module, and set `transport` (and `device`, unless it is the CPU)."""

    transport: ClassVar[type[Transport]]
    device: ClassVar[str] = "cpu"

    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls) -> Iterator[_EchoPair]:
        ability = cls.transport.probe(Host("127.0.0.1", cls.device))
        if cls.device == "cuda":
            needed, found = 1 + ability.distinct_gpus, torch.cuda.device_count()
            if found < needed:
                pytest.skip(f"needs {needed} CUDA device(s), found {found}")
        if ability.problem:
            pytest.skip(ability.problem)
        with _registry.registered(cls.transport):
            pair = _EchoPair(cls.transport, cls.device)
            yield pair
            pair.there.kill()
            stop_endpoint(pair.here)

    def _floats(self, nbytes: int) -> torch.Tensor:
        return torch.rand(nbytes // 4, device=self.device)

    def test_generated_values_arrive_equal(self, pair: _EchoPair) -> None:
        values = st.recursive(
            _tensors(self.device) | st.integers() | st.text(max_size=5),
            lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner),
            max_leaves=8,
        )

        @settings(max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
        @given(values)
        def check(value: Any) -> None:
            got = pair.round_trip([value])
            _assert_same(got, [value])
            _assert_same(pair.round_trip([value], into=got), [value])

        check()

    def test_every_dtype_at_mixed_alignments(self, pair: _EchoPair) -> None:
        value = [_noise(dtype, size, device=self.device) for dtype in _DTYPES for size in (0, 3)]
        value += [_noise(dtype, device=self.device) for dtype in _DTYPES]
        _assert_same(pair.round_trip(value), value)
        assert pair.here.local.received[pair.name] > 0

    def test_parameters_stay_tied_and_travel_once(self, pair: _EchoPair) -> None:
        weight = torch.nn.Parameter(self._floats(_MIB).view(512, 512))
        value = [weight, weight, weight.detach(), weight.detach().t()]
        before = pair.here.local.received.total()
        got = pair.round_trip(value)
        _assert_same(got, value)
        assert got[0] is got[1]
        assert len(set(map(start_of, got))) == 1
        assert pair.here.local.received.total() - before == _MIB

    def test_sparse_lazy_and_nested_in_objects(self, pair: _EchoPair) -> None:
        dense = torch.eye(5, device=self.device)
        wave = torch.randn(4, dtype=torch.complex64, device=self.device)
        with warnings.catch_warnings(action="ignore"):
            sparse = [dense.to_sparse(), dense.to_sparse_csr()]
            value = types.SimpleNamespace(sparse=sparse, lazy=(wave, wave.conj(), wave.conj().imag))
            _assert_same(pair.round_trip(value), value)

    def test_numpy_arrays(self, pair: _EchoPair) -> None:
        if "cpu" not in self.transport.devices:
            pytest.skip("arrays are in host memory")
        grid = numpy.arange(600_000.0).reshape(600, 1000)
        records = numpy.array([(1, "ab"), (2, "c"), (3, "")], dtype="<i2,<U3")
        value = [grid, grid.T, grid[::-2, 1::3], numpy.array(7), grid[:0], records, records[::2]]
        value += [numpy.arange(4).astype(kind) for kind in (">i4", "M8[s]", object, bool)]
        _assert_same(pair.round_trip(value), value)

    def test_ten_thousand_small_tensors(self, pair: _EchoPair) -> None:
        value = {f"w{index}": self._floats(4 * (index % 50)) for index in range(10_000)}
        _assert_same(pair.round_trip(value), value)

    def test_a_tensor_above_2_gib(self, pair: _EchoPair) -> None:
        block = _noise(torch.int64, 1_000_003, device=self.device)
        value = block.repeat(2**31 // block.nbytes + 1)
        pair.echo()
        pair.send(value).result(PATIENCE)
        value.zero_()
        pair.recv(into=value).result(PATIENCE)
        pair.there.result()
        assert all(torch.equal(row, block) for row in value.view(-1, len(block)))

    def test_into_fills_strided_tensors_in_place(self, pair: _EchoPair) -> None:
        value = {"a": self._floats(24 * _MIB).view(3, 2048, 1024), "b": self._floats(64), "step": 7}
        backing = torch.zeros(1024, 3, 4096, device=self.device)
        into = {"b": torch.zeros(16, device=self.device), "a": backing.permute(1, 2, 0)[:, ::2]}
        got = pair.round_trip(value, into)
        _assert_same(got, value)
        assert got["a"] is into["a"] and not backing[:, :, 1::2].any()

    def test_a_mismatch_writes_and_consumes_nothing(self, pair: _EchoPair) -> None:
        value = {"a": self._floats(_MIB), "b": self._floats(64)}
        into = {"a": torch.zeros_like(value["a"]), "b": torch.zeros(3, device=self.device)}
        with pytest.raises(ConfigError, match=r"\['b'\]"):
            pair.round_trip(value, into)
        assert not into["a"].any()
        _assert_same(pair.recv().result(PATIENCE), value)

    def test_order_holds_in_both_directions_at_once(self, pair: _EchoPair) -> None:
        values = [self._floats(size) for size in (4, 5 * _MIB, 0, 4096, 17 * _MIB) * 4]
        pair.echo(len(values))
        sends = [pair.send(value) for value in values]
        _assert_same([pair.recv().result(PATIENCE) for _ in values], values)
        pair.there.result()
        assert [send.result(PATIENCE) for send in sends] == [None] * len(values)

    def test_a_cancelled_send_arrives_as_it_was_or_not_at_all(self, pair: _EchoPair) -> None:
        pair.there.start(_count_changed, pair.here.local.address)
        value, delay = torch.zeros(_MIB, device=self.device), 0.005
        for _ in range(60):
            sending = pair.send(value.zero_())
            time.sleep(random.random() * delay)
            delay *= 1.2 if sending.cancel() else 0.7  # Stays near the length of a transfer.
            value[-1024:] = 1
        pair.send(None).result(PATIENCE)
        assert pair.there.result() == 0

    def test_a_peers_death_is_an_error_and_its_replacement_works(self, pair: _EchoPair) -> None:
        value = self._floats(64 * _MIB)
        pair.echo(100)
        sends = [pair.send(value) for _ in range(100)]
        pair.recv().result(PATIENCE)
        silent = pair.here.recv(pair.there.address, tag="never")
        pair.replace_child()
        for waiting in (silent, sends[-1]):
            with pytest.raises(MemberLostError):
                waiting.result(PATIENCE)
        for send in sends:
            with contextlib.suppress(MemberLostError):
                send.result(PATIENCE)
        _assert_same(pair.round_trip(value), value)
