"""A policy as one ONNX file, from raw features to actions."""

from backtrail.export.onnx.model import export_onnx

__all__ = ["export_onnx"]
