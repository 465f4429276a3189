"""Writes a policy as ONNX or as C, and checks the file. Start reading at deployment.py."""
