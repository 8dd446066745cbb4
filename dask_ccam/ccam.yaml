ccam:
  enabled: true     # false turns off the rewrite, coding and rescue
  rewrite: true     # false leaves products as Dask builds them, so that results are its own bit for bit
  code: rkrp
  redundancy: auto  # or the number of losses always survived
  rescue: true      # run a second copy of work that a straggler holds up
  protect: false    # on a scheduler: protect every client's jobs
  unresponsive-after: auto  # on a scheduler: how long a worker may be silent before its work is rescued
  fence-after: 5s   # under protect, a worker that is silent for so long in a write is ended; null for never
  backups: true     # on a scheduler: under protect, back up dear results and keep a shuffle's shards
  notice: 25s       # on a worker: under protect, it leaves within this time of SIGTERM; null for at once
  promote: true     # under enable, encode a persisted matrix that is multiplied again and again
  strict: false     # raise when a product cannot be rewritten
  panel-size: 64 MiB  # of input chunks that one task multiplies, unless a single pair is larger
  task-memory: null   # the most that one task may hold; plans shrink to fit, or are refused
  repair-delay: 10s   # resident data waits this long for a replacement worker before it takes a smaller code
