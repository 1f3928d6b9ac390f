"""From polykern's IR to LLVM's, and from there to machine code."""
