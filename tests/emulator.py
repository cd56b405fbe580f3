"""Runs the loader's real launch code on a CPU. Each entry is replaced by one that reads the same raw arguments."""

import ctypes
from types import SimpleNamespace

import torch

from cubinet import Device
from cubinet.format.abi import entry_of, port_slot
from cubinet.format.schema import SCALE_BLOCK, Axis, port_dtype
from cubinet.ops.packed import Form
from cubinet.runtime import ffi
from cubinet.torch import adapter, gpu
from cubinet.torch.reference import evaluate, scaled
from cubinet.torch.unpacking import unpack


def _at(address, shape, strides, dtype):
    dtype = getattr(torch, dtype)
    count = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def _described(artifact, arguments, name):
    descriptor, operand = arguments.tensors[name], artifact.operands[name]
    assert arguments.addresses[name] % operand.alignment == 0
    return _at(arguments.addresses[name], tuple(descriptor.shape), tuple(descriptor.strides), operand.dtype)


def _gemm(artifact, arguments):
    a, b, out = (_described(artifact, arguments, name) for name in ("a", "b", "out"))
    (batches, m, k), (groups, _, n) = a.shape, b.shape

    def operand(slot, shape, dtype):
        return _at(arguments.addresses[slot], shape, arguments.integers[slot], dtype)

    scale_a = scale_b = None
    if artifact.block_scaled:
        k_blocks, n_blocks = -(-k // SCALE_BLOCK), -(-n // SCALE_BLOCK)
        scale_a = operand("scale_a", (batches, m, k_blocks), "float32")
        scale_b = operand("scale_b", (groups, k_blocks, n_blocks), "float32")
    if artifact.weights:
        form = Form(artifact.weights, (n, k), bool(*arguments.integers["packed_as_gated"]))
        data = _at(arguments.addresses["b"], form.stored.shape, form.stored.strides, "uint8")
        b = unpack(data, form, artifact.operands["a"].dtype, torch.float64).T
    product = scaled(a, scale_a) @ scaled(b, scale_b)
    if artifact.grouped:
        rows, ends = torch.arange(m), operand("offsets", (groups,), "int32").contiguous()
        product = torch.cat([product, torch.zeros_like(product[:1])])[torch.bucketize(rows, ends, right=True), rows]

    graph, operands = artifact.epilogue, {}
    for port in graph.ports if graph else ():
        slot = port_slot(port.name)
        if port.kind == "scalar":
            operands[port.name] = float(arguments.scalars[slot])
        elif port.kind == "choice":
            operands[port.name] = port.options[arguments.integers[slot][0]]
        elif arguments.addresses[slot]:
            rows = m if port.kind in ("full", "column") else 1
            columns = out.shape[2] if port.kind in ("full", "row") else 1
            dtype = port_dtype(port, artifact.operands["a"].dtype, artifact.operands["out"].dtype)
            operands[port.name] = operand(slot, (batches, rows, columns), dtype)
    outputs = evaluate(graph, product, operands) if graph else {"out": product}
    for name, values in [(name, values.clone()) for name, values in outputs.items()]:
        (out if name == "out" else operands[name]).copy_(values)


def _axes(integers):
    count, *values = integers
    return [Axis(*values[4 * i : 4 * i + 4]) for i in range(count)]


def _copy(artifact, arguments):
    integers, schedule = arguments.integers, artifact.design.schedule
    dtypes = [artifact.operands[name].dtype.replace("uint", "int") for name in ("src", "out")]
    source_size, target_size = (getattr(torch, dtype).itemsize for dtype in dtypes)
    axes = _axes(integers["outer"])
    if schedule in ("rows", "elements"):
        axes.append(Axis(*integers["inner"]))
    elif schedule == "transpose":
        axes += _axes(integers["x"]) + _axes(integers["y"])
    else:
        (channels,), (positions,), (plane,) = integers["channels"], integers["positions"], integers["plane_stride"]
        if schedule == "interleave":
            axes += [
                Axis(channels, channels, plane, target_size),
                Axis(positions, positions, source_size, channels * target_size),
            ]
        else:
            axes += [
                Axis(channels, channels, source_size, plane),
                Axis(positions, positions, channels * source_size, target_size),
            ]
    extents, source_extents, source_strides, target_strides = zip(*axes, strict=True)
    target = _at(arguments.addresses["out"], extents, [each // target_size for each in target_strides], dtypes[1])
    bits = target.view(getattr(torch, f"int{8 * target_size}"))
    bits.fill_(integers["pad"][0] >> 64 - 8 * target_size)
    if 0 not in source_extents:
        strides = [each // source_size for each in source_strides]
        target[tuple(map(slice, source_extents))] = _at(arguments.addresses["src"], source_extents, strides, dtypes[0])


def _custom(artifact, arguments):
    """The tests' kernels, by name."""
    tensors = {each.name: _described(artifact, arguments, each.name) for each in artifact.signature.tensors}
    if artifact.signature.name == "add":
        torch.add(tensors["x"], tensors["y"], out=tensors["out"])
    else:
        tensors["total"].mul_(arguments.scalars["factor"]).add_(arguments.scalars["step"])


class Emulator:
    """CPU tensors count as being on an H100. `launched` lists the artifacts, in order."""

    def __init__(self, patch):
        self.launched = []
        self.device = Device.typical("sm_90")
        thread = SimpleNamespace(current_stream=lambda gpu: 0)
        patch(gpu, "index_of", lambda tensor: 0 if tensor.device.type == "cpu" else None)
        patch(gpu, "context", lambda index: gpu.Context(thread, self._empty_strided, None))
        patch(adapter, "device", lambda index: self.device)
        patch(ffi, "entry", self._entry)

    @staticmethod
    def _empty_strided(shape, strides, dtype):
        """Poisoned, so that a temporary that is read before it is written shows."""
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        ctypes.memset(tensor.data_ptr(), 0xFF, tensor.untyped_storage().nbytes())
        return tensor

    def _entry(self, artifact, catalog):
        slots, run = entry_of(artifact), {"gemm": _gemm, "copy": _copy, "custom": _custom}[artifact.op]

        def launch(*positional):
            arguments = slots.unpack(positional)
            assert len(slots.pack(arguments)) == len(positional)
            self.launched.append(artifact)
            # Like a kernel, it is unseen by autocast and by torch function modes.
            with torch.autocast("cuda", enabled=False), torch._C.DisableTorchFunction(), torch.no_grad():
                run(artifact, arguments)

        return launch
