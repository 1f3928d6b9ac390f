"""GPU kernels for small filters, in which a thread slides a window down a strip of the image."""
