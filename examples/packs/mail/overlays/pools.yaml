topics:
  job.mail.*: mail
  job.mail.scan: [mail-spare, mail]
pools:
  mail: {requires: ["network:egress"]}
  mail-spare: {requires: []}
