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
  - Basics:
      - Which method: which-method.md
      - Which set: sets.md
      - With optax: optax.md
      - More about running: running.md
      - Measuring regret: regret.md
      - Solving one problem: solve.md
  - Applications:
      - Training neural networks: networks.md
      - Matrix completion: completion.md
      - Gaps in a table of series: gaps.md
      - Ratings and recommendations: ratings.md
      - Video backgrounds: background.md
  - At scale:
      - Sweeps, streams and devices: sweeps.md
      - Matrices too large to form: low-rank.md
  - Research:
      - Experiments of your own: comparing.md
      - Other online methods: methods.md
      - Your own set: own-set.md
      - Your own method: own-method.md
      - The paper's experiments: experiments.md
  - Reference:
      - Benchmarks: benchmarks.md
      - Inside ofw_auto: ofw-auto.md
      - Architecture: architecture.md
      - API reference: api.md
