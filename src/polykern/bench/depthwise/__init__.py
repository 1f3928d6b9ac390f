"""What the depthwise suites share: layers, contenders, and the table that compares them."""
