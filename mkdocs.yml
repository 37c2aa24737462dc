site_name: torchdist
site_dir: build/manual
use_directory_urls: false
strict: true
theme: readthedocs
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: public
            inherited_members: true
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - tutorial.md
  - choosing.md
  - migrating.md
  - Recipes:
      [recipes/lora.md, recipes/large-model.md, recipes/evaluation.md, recipes/tensorboard.md, recipes/streaming.md,
       recipes/slurm.md, recipes/kubernetes.md, recipes/tpu-pod.md, recipes/spot.md, recipes/stuck.md]
  - Topics:
      [training.md, same-answer.md, launching.md, status.md, gpus.md, checkpoints.md, lost-ranks.md, large-models.md,
       embeddings.md, growing-tables.md, parameter-servers.md, tpu.md, memory.md, variables.md, collectives.md]
  - Reference: [api.md, reference.md, errors.md, combinations.md, performance.md, security.md, compatibility.md]
  - Development: [architecture.md, testing.md]
