version: 1
owner: team-ocr
resources:
  - id: page
    type: schema
    name: ocr/Page
    schema: # or `file: page.json`
      type: object
      required: [number]
      properties:
        number: {type: integer, minimum: 1}
  - id: gpus
    type: pool
    name: ocr-gpu
    requires: [gpu]
  - id: scan
    type: topic
    name: job.ocr.scan
    pool: ocr-gpu
    input_schema_id: ocr/Page
    timeout_seconds: 300
  - id: flags
    type: flags
    schema_enforcement: enforce
    worker_attestation: off
