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
    - title: Chapters
      children:
        - pattern: notebooks/[0-9][0-9]_*.ipynb
    - title: Manual
      children:
        - pattern: docs/*.md
site:
  template: book-theme
  options:
    style: scripts/site.css
    logo_text: The MIRA book
