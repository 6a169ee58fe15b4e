site_name: ofwjax
theme:
  name: readthedocs
markdown_extensions: [tables, fenced_code]
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warnings: false}
            show_root_heading: true
            show_source: false
nav:
  - Getting started: index.md
  - Which method: which-method.md
  - Which set: sets.md
  - optax recipes: optax.md
  - Training networks: networks.md
  - Sweeps, streams and devices: sweeps.md
  - Matrices too large to form: low-rank.md
  - Solving one problem: solve.md
  - Measuring regret: regret.md
  - Feedback and comparisons: comparing.md
  - Matrix completion: completion.md
  - Gaps in a table of series: gaps.md
  - Ratings and recommendations: ratings.md
  - Video backgrounds: background.md
  - Your own set: own-set.md
  - Your own method: own-method.md
  - The comparison methods: methods.md
  - The paper's experiments: experiments.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
  - API reference: api.md
