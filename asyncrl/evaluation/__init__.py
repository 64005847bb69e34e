"""Using a trained policy: acting, scoring, video and ONNX export."""
