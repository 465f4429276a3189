"""Writes a policy as ONNX or as C, and checks what it wrote against the policy."""
