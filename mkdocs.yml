site_name: raymoe
site_dir: build/site
use_directory_urls: false  # so that the built pages open from a disk
strict: true
theme: {name: readthedocs, highlightjs: false}
hooks: [docs/hooks.py]
exclude_docs: |
  /hooks.py
  __pycache__/
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [framework]
          options:
            heading_level: 2
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
            merge_init_into_class: true
            filters:  # the rest of these classes is for raymoe's own use
              - "!^_"
              - "!^(note_shares|has_state|is_last_stage|sum_on_host|head_weight|data_workers|micro_batches|replicas)$"

nav:
  - Home: README.md
  - Tutorials: [tutorial-pretrain.md, tutorial-chats.md, tutorial-cluster.md]
  - Starting: [running.md, config.md, options.md, CHANGELOG.md]
  - Data: [data.md, chats.md]
  - Models: [weights.md, families.md, lora.md, routing.md]
  - Runs: [runs.md, formats.md, sweeps.md, inference.md]
  - Scale: [parallel.md, memory.md, plan.md, gpu.md, clusters.md, jobs.md]
  - Your code: [extending.md, layer.md, primitives.md, gradcheck.md, api.md]
  - The project: [performance.md, tested.md, architecture.md, CONTRIBUTING.md]
