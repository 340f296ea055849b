site_name: thinmat
site_dir: build/site
hooks: [scripts/site_hooks.py]
watch: [README.md, include, python]

theme:
  name: readthedocs

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # anchors as on GitHub

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false # so the site builds without PyTorch or the kernels
            docstring_style: null
            filters: ["!^_", "!^(forward|extra_repr|size|dim|numel)$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - README.md
  - Guides:
      - docs/guides/installing.md
      - docs/guides/choosing.md
      - docs/guides/pruning.md
      - docs/guides/recovery.md
      - docs/guides/experts.md
      - docs/guides/running.md
      - docs/guides/serving.md
      - docs/guides/fine-tuning.md
      - docs/guides/faster-prompts.md
      - docs/guides/long-attention.md
      - docs/guides/activation-sparsity.md
      - docs/guides/distributed.md
      - docs/guides/using-c.md
      - docs/guides/migrating.md
  - docs/performance.md
  - Reference:
      - docs/reference/python.md
      - docs/reference/commands.md
      - docs/reference/c.md
      - docs/reference/two-four.md
      - docs/reference/eight-bit.md
      - docs/reference/int4.md
      - docs/reference/experts.md
      - docs/reference/sparse-inputs.md
      - docs/reference/block-sparsity.md
      - docs/reference/attention.md
      - docs/reference/gathered-products.md
      - docs/reference/formats.md
      - docs/reference/benchmark.md
      - CHANGELOG.md
  - Internals:
      - docs/internals/architecture.md
      - docs/internals/kernels.md
      - docs/internals/integrations.md
      - docs/internals/developing.md
      - docs/internals/simulator.md
      - docs/internals/glossary.md
