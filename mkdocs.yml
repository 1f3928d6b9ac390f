site_name: polykern
site_description: Deep-learning operator kernels, compiled on demand for CPUs and GPUs
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
exclude_docs: "*.py"
markdown_extensions: [pymdownx.highlight: { noclasses: true }, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
            docstring_options: { warn_missing_types: false }
nav:
  - Quick start: index.md
  - Guide: guide.md
  - Coming from other libraries: migrating.md
  - Operators:
      - Depthwise convolution: depthwise.md
      - Norms: norms.md
      - Images: images.md
      - Image transforms: transforms.md
      - Elementwise functions: elementwise.md
      - Repeating: repeating.md
      - Sampling: sampling.md
  - In your stack:
      - Compiling a model: compiling.md
      - Replay with CUDA graphs: replay.md
      - Serving: serving.md
      - Accelerating without tracing: models.md
      - Language models: language-models.md
      - PyTorch tensors: pytorch.md
      - JAX and Flax: jax.md
      - CuPy: cupy.md
      - OpenCL and new devices: devices.md
      - Deploying: deploying.md
      - Command line: command-line.md
  - Writing kernels:
      - Defining an operator: operators.md
      - The kernel language: language.md
  - Reference:
      - API: api.md
      - Support: support.md
      - Numerics: numerics.md
      - Limits: limits.md
  - Benchmarks: benchmarks.md
  - For contributors:
      - Internals: internals.md
      - How models are fused: fusion.md
      - Depthwise schedules: schedules.md
      - Stages: stages.md
      - Contributing: contributing.md
      - Testing: testing.md
      - Stored formats: formats.md
