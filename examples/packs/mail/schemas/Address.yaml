type: string
pattern: "@"
