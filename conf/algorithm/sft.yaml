defaults:
  - sft_schema
