"""From a call to a launch: operators, plans, the kernel cache, and the two plug-in protocols."""
