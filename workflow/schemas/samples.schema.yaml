$schema: https://json-schema.org/draft/2020-12/schema
description: >-
  One analysed row of the sample sheet, keyed by the roles in `columns`.
  Every cell is text, and the sheet may have any other columns.
type: object
required: [id, label]
properties:
  id: {$ref: "#/$defs/name"}
  visit: {$ref: "#/$defs/name"}
  label: {$ref: "#/$defs/name"}
$defs:
  name:
    # Names are written to the result tables, where a leading = + - or @ would start a formula.
    description: one line of up to 200 characters that is a number or does not start with = + - @
    type: string
    maxLength: 200
    pattern: '^([+-][0-9.]+|[^=+@\x00-\x1f-][^\x00-\x1f]*)$'
