"""The tuned GPU kernels, family by family, and what several families share."""
