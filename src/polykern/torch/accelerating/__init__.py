"""Taking over the depthwise convolutions of a model, one call at a time."""
