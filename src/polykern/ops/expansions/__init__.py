"""A dense layer and the depthwise layer after it as one CPU kernel, for frozen models."""
