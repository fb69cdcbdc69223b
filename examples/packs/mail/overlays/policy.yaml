rules:
  - id: approve-writes
    match: {topics: ["job.mail.*"], risk_tags: [write]}
    decision: require_approval
    reason: a person reads mail before it goes out
