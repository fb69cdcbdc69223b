id: mail.reply
steps:
  draft: {type: worker, topic: job.mail.draft, input_schema_id: mail/Message}
