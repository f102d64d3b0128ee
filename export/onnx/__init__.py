"""ONNX files as models. A file is translated to torch's operators, and then exported as usual."""
