"""Writing tensors in the safetensors format as a stream, which needs no second copy of them in memory."""

import json
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

# In the order in which the format's own library lays them out, which keeps every tensor aligned.
_TYPES = {
    **{torch.uint64: "U64", torch.int64: "I64", torch.float64: "F64", torch.complex64: "C64"},
    **{torch.float32: "F32", torch.uint32: "U32", torch.int32: "I32"},
    **{torch.bfloat16: "BF16", torch.float16: "F16", torch.uint16: "U16", torch.int16: "I16"},
    **{torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL"},
}


def safetensors_stream(tensors: Mapping[str, Tensor]) -> Iterator[memoryview]:
    """Yield the bytes of a safetensors file. They may be the tensors' own memory, so use them before those change."""
    order = list(_TYPES)
    named = sorted(tensors.items(), key=lambda item: (order.index(item[1].dtype), item[0]))
    entries, end = {}, 0
    for name, tensor in named:
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": _TYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % 8)
    yield memoryview(len(header).to_bytes(8, "little") + header)
    for _, tensor in named:
        # One layer of several networks lies in rows that are apart.
        apart = tensor.ndim > 1 and not tensor.is_contiguous() and tensor[0].is_contiguous()
        yield from map(bytes_of, tensor if apart else [tensor])


def bytes_of(tensor: Tensor) -> memoryview:
    """Return a tensor's bytes. If it is contiguous and on the CPU, they are not copied."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    # Fewer than two values count as contiguous whatever their stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data
