# `make book` builds this project from a copy in _build/book that holds the executed chapters.
version: 1
project:
  title: The MIRA book
  description: A multiplayer world model that you can read, train and play
  license: MIT
  error_rules:
    - rule: reference-target-explicit  # a plain link to a heading also works on GitHub
      severity: ignore
  toc:
    - file: README.md
    - title: Play, and take the model apart
      children:
        - pattern: notebooks/0[1-8]_*.ipynb
    - title: Measure what it has learned
      children:
        - pattern: notebooks/{09,1[0-5]}_*.ipynb
    - title: Find out which parts it needs
      children:
        - pattern: notebooks/{1[6-9],2[0-4]}_*.ipynb
    - title: Go further
      children:
        - pattern: notebooks/{2[5-9],3[0-9]}_*.ipynb
    - title: Manual
      children:
        - pattern: docs/*.md
site:
  template: book-theme
  options:
    style: scripts/site.css
    logo_text: The MIRA book
