site_name: rollick
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [site.css]
use_directory_urls: false # so that links work when site/ is opened without a server
hooks: [docs/hooks.py]
exclude_docs: |
  /*.py
  __pycache__/
validation:
  anchors: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: ["docs/api.py:ExamplesAsCode"]
            docstring_options: { warn_missing_types: false, returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            line_length: 90
            members_order: source
            group_by_category: false
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
nav:
  - Overview: index.md
  - installation.md
  - tutorial.md
  - glossary.md
  - The command: [training.md, not-learning.md, experiments.md, algorithms.md, your-env.md, goals.md, teams.md, datasets.md, extending.md, from-sb3.md]
  - The library: [envs.md, writing-envs.md, transforms.md, collectors.md, ray.md, modules.md, replay.md, losses.md, logging.md, capture.md]
  - From TorchRL: [porting.md, lacking.md]
  - Measurements: [performance.md, benchmarks.md, results.md]
  - API reference:
      - Where to look: reference.md
      - reference/rollick.md
      - reference/training.md
      - reference/training.algorithms.md
      - reference/envs.md
      - reference/envs.native.md
      - reference/envs.transforms.md
      - reference/collectors.md
      - reference/modules.md
      - reference/modules.distributions.md
      - reference/data.md
      - reference/data.replay_buffers.md
      - reference/data.datasets.md
      - reference/objectives.md
      - reference/objectives.value.md
      - reference/record.md
      - reference/utils.md
      - reference/types.md
  - The project: [CHANGELOG.md, formats.md, architecture.md, CONTRIBUTING.md]
