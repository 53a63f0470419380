import torch
from safetensors.torch import save

from feduq.tensor_stream import bytes_of, safetensors_stream


def test_the_stream_is_the_file_that_safetensors_writes():
    rows = torch.arange(60.0).view(3, 20)
    tensors = {
        "größe": rows,
        "a layer of three networks": rows[:, 4:16].view(3, 3, 4),
        "transposed": rows.T,
        "repeated": torch.ones(1).expand(5),
        "one": torch.ones(()).expand(1),
        "scalar": torch.tensor(2.5, dtype=torch.float64, requires_grad=True),
        "empty": torch.zeros(2, 0),
    }
    kinds = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool, torch.bfloat16, torch.half)
    tensors |= {str(kind): torch.arange(3).to(kind) for kind in kinds}
    copies = {name: own.detach().clone(memory_format=torch.contiguous_format) for name, own in tensors.items()}
    assert b"".join(safetensors_stream(tensors)) == save(copies)


def test_contiguous_tensors_are_not_copied():
    content = bytes_of(tensor := torch.zeros(4, dtype=torch.uint8))
    tensor[2] = 7
    assert bytes(content) == b"\0\0\7\0"
