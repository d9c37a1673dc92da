site_name: memorylayer_client
site_description: A typed async Python client for MemoryLayer
strict: true
# So that the built pages also work when opened from a folder.
use_directory_urls: false
hooks: [docs/_site/hooks.py]
exclude_docs: _site/*.py
extra_css: [_site/style.css]
watch: [memorylayer_client, examples, CHANGELOG.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Switch to dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Switch to light }

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/_site/signatures.py]
            filters: ["!^_"]
            inherited_members: true
            line_length: 70
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            show_symbol_type_toc: true
            signature_crossrefs: true

nav:
  - Manual:
      - Start here: index.md
      - tutorial.md
      - Conversations:
          - transcripts.md
          - messages.md
          - threads.md
          - changes.md
      - Models:
          - context.md
          - formats.md
          - frameworks.md
      - Chat UIs:
          - replies.md
          - follow.md
          - ui.md
          - chat-backend.md
      - Memory:
          - recall.md
          - named-memory.md
      - Shared resources:
          - catalog.md
          - refinements.md
          - views.md
          - go-names.md
      - Your application:
          - transports.md
          - identity.md
          - errors.md
          - synchronous.md
          - testing.md
      - Operations:
          - scale.md
          - erasure.md
          - backups.md
          - command-line.md
          - limits.md
  - API reference:
      - Main package:
          - reference/store.md
          - reference/messages.md
          - reference/events.md
          - reference/transports.md
          - reference/errors.md
          - reference/recall.md
          - reference/catalog.md
          - reference/refinements.md
          - reference/views.md
      - Modules:
          - admin: reference/admin.md
          - formats: reference/formats.md
          - keyvalue: reference/keyvalue.md
          - aiohttp: reference/aiohttp.md
          - aether: reference/aether.md
          - otel: reference/otel.md
          - local: reference/local.md
          - testing: reference/testing.md
      - Integrations:
          - claude_agent_sdk: reference/claude_agent_sdk.md
          - google_adk: reference/google_adk.md
          - langchain: reference/langchain.md
          - langgraph: reference/langgraph.md
          - openai_agents: reference/openai_agents.md
          - pydantic_ai: reference/pydantic_ai.md
  - Examples: [] # The hooks fill it.
  - About:
      - performance.md
      - architecture.md
      - stored-formats.md
      - CHANGELOG.md
