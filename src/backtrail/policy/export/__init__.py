"""A policy as one ONNX file, from raw features to actions."""

from backtrail.policy.export.model import export_onnx

__all__ = ["export_onnx"]
