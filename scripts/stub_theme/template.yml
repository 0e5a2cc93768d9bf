# Stands in for the theme that MyST downloads, so that the book can be checked with no network.
jtex: v1
title: Stub theme
description: Renders nothing. MyST still parses every page and resolves every reference.
version: 1.0.0
license: MIT
files:
  - template.yml
options:
  - type: file
    id: style
  - type: string
    id: logo_text
