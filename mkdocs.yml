site_name: lightrl
theme: readthedocs
use_directory_urls: false
strict: true
hooks: [docs/reference.py]
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Tutorial: index.md
  - Coming from Stable-Baselines3: from-sb3.md
  - Guides:
      - recipes.md
      - environments.md
      - functional-environments.md
      - troubleshooting.md
      - tasks.md
      - curricula.md
      - simulators.md
      - meta-learning.md
      - multi-agent.md
      - offline.md
      - algorithms.md
      - experiments.md
      - exporting.md
      - reliability.md
      - scaling.md
      - compiling.md
  - Methods:
      - methods.md
      - policy-gradients.md
      - q-learning.md
      - actor-critics.md
      - exploration.md
      - replay.md
      - impala.md
      - evolution.md
      - autoencoders.md
  - Reference:
      - glossary.md
      - commands.md
      - api.md
      - originals.md
      - architecture.md
      - benchmarks.md
