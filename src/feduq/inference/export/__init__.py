"""Export of a trained model to one ONNX file, which encodes its input and gives the whole answer."""

from feduq.errors import need_extra

for _module in ("onnx", "onnxscript", "onnxruntime"):
    need_extra("export", _module, "Export to ONNX needs")
