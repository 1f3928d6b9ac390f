"""One folder for each kind of device, and `llvm` for the lowering that they share."""
