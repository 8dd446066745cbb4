"""The thresholds that steer decisions. Read each as `tuning.NAME`, so that one patch reaches every reader.

Times are in seconds and sizes in bytes. Facts, formats and stated limits are kept beside their code.
"""

# Looking again, and trying again
TICK = 0.04  # between two looks at a running job or a late worker: under half a pulse
SLOW_TICK = 0.2  # between two looks where nothing is urgent, and before a question is repeated
RETRY_PAUSE = 0.1  # before asking a peer again: short beside any verdict, yet no busy loop
RECONSIDER = 1.0  # between two looks that are dear, as at a whole lineage or at every stripe
LAPSE = 1.5  # after which a request that nobody has repeated is dropped: longer than RECONSIDER
LONGEST_WAIT = 10.0  # for a lease or for reserved memory; going on without it rules out a deadlock
LONGEST_PAUSE = 60.0  # of anything that keeps failing, so that it is tried again in the end
MAX_ERRORS = 2  # of one piece of work: the first may be chance, and the second is not
MAX_MISHAPS = 4  # the same, where a lost worker or connection is the likely cause

# What the plugin may cost
REVIEW_SHARE = 0.1  # of the scheduler's time, for rescue in a large job
UPKEEP_SHARE = 0.03  # of a process's time, for each chore: digests, or a feature's reviews
WORK_SLICE = 0.02  # of the scheduler's at a time, so that it reads pulses in between
AUDIT_PER_GROUP = 0.005  # more between two audits, for each group: their share of time stays bounded
SHORTLIST = 16  # workers or tasks that one choice weighs, so that it costs the same on any cluster
MAX_THIEVES = 32  # idle workers that one review finds work for; the others wait a tick
MAX_LINEAGE = 2000  # tasks; to make more again is dearer than any wait, and so is reading them
HISTORY = 200  # entries in a record of events, workers or kinds of work, which must not grow for ever
LONG_HISTORY = 2000  # in one of tasks or of transfers

# Pulses and silence
PULSE_INTERVAL = 0.1  # it bounds how soon a freeze is seen
PULSES_PER_SECOND = 500  # over the whole cluster, at most: the scheduler has to read them
LATE_PULSES = 1.5  # one is surely missing: no verdict yet, but a reason to look
MISSED_PULSES = 3.5  # three are missing, which a busy worker's jitter does not explain
HICCUP = 1.0  # healthy workers fall silent too, for a garbage collection or a burst of page faults
STALL = 0.25  # an event loop, a worker's or the scheduler's, that has missed two pulses
STALLED_SHARE = 0.25  # of an interval; a pulse so late shows a process that is short of CPU time
LONG_STALL_SHARE = 0.5  # so late a pulse excuses any slow transfer
STALL_CREDIT = 1.2  # of punctuality that shorter stalls are set against: twice LINK_WAIT
MAX_EXCUSE = 5.0  # a loop that is stuck for longer is as bad as a frozen one
GIL_WAKES = 60.0  # a second; a thread that waits for the GIL wakes every 5 ms, and a stuck one never
GIL_EXCUSE = 10.0  # that any task may hold the GIL, since one call into C can take seconds
LISTEN_AGAIN = 0.7  # between two orders to pulse, which also pace a slow worker's probes
LISTEN_LINGER = 1.0  # iterative jobs pause between steps
HIRING_GRACE = 1.5  # for the other agents after the first, so that a frozen worker holds up no job

# Speed, as a share of the peers'
SLOW_BELOW = 0.3  # a worker is sidelined; above that, placing by speed is enough
RECOVERED_ABOVE = 0.5  # higher, so that a verdict does not flap
LIKE_PEERS_ABOVE = 0.8  # smaller differences are noise
STEADY_BELOW = 0.625  # for attempts that are not late to count against their worker
PACES = 10  # of those attempts: enough to tell half speed where tasks differ by a third
IDLE_BELOW = 0.4  # a worker that was late with so little CPU time was not just busy
MIN_SPEED = 0.02  # estimates are divided by it
MIN_CPU_RATE = 0.05  # of a core; below it a task waits for I/O or a GPU, and its CPU time says nothing
HABIT = 30  # pulses that show whether a kind of task mostly waits
NOISE = 0.05  # shorter times, and differences of times, are lost in the clocks' jitter
WINDOW = 0.5  # of work that a verdict rests on: five pulses
MIN_EVIDENCE = 0.25  # of work, so that one or two odd pulses accuse nobody
PROBE_SECONDS = 0.42  # three whole pulses, so that one probe can outweigh a bad record
CONTEMPORARY = 1.5  # peers are compared within this if possible, as all of them may have slowed
EVIDENCE_LIFE = 3.0  # then a worker gets another chance
TIMING_LIFE = 10.0  # longer, because whole tasks end more seldom than pulses come
MEMORY = 60.0  # for which the peers' rates, gaps and transfers tell what is usual

# Links
LINK_BYTES = 500_000  # smaller transfers measure latency
LINK_WAIT = 0.6  # a receiver that was busy, or waited less, has no complaint about the link
SLOW_LINK = 0.15  # of the typical bandwidth; sound transfers differ several times over
SLOW_UNFINISHED_LINK = 0.25  # of a bound, which the real figure is likely to be well below
LINK_SUSPICION = 4.0  # after its last slow transfer; only new work can show that it has recovered
LINK_FADE = 0.97  # per transfer, so that the last few dozen count
AFTERMATH = 0.4  # of naming sources after a fault: a worker would ask for another only once a second

# Estimates, until there are measurements
FIRST_GUESS_FLOPS = 20e9  # about one core's BLAS
LATENCY = 0.002  # of any task or transfer, however small
ROUND_TRIP = 0.02  # of any answer from a busy worker, at full speed
UNKNOWN_RESULT_BYTES = 8e6  # enough to keep a task from behind a slow link
PRIOR_CHANCE = 0.005  # that a block meets a straggler: low, so that a calm cluster pays for no parity
PRIOR_WEIGHT = 10.0  # blocks that this counts as, so that the first fault outweighs it
CHANCE_HALF_LIFE = 120.0  # so that a storm is remembered from one job to the next
CHANCE_HALF_LIFE_BLOCKS = 40.0  # and forgotten after a few calm waves

# Placement
TRANSFER_WEIGHT = 0.7  # an idle worker fetches from several senders at once
SATURATED_WEIGHT = 3.0  # on a full cluster a transfer takes time from the tasks at both of its ends
STREAMING_WEIGHT = 12.0  # in a long streamed job a worker catches up, so moving its inputs seldom pays
MIN_WAVES = 4  # a shorter job is over before its inputs have been copied everywhere
MIN_PANEL_BYTES = 4e6  # smaller ones, if streamed, would wait longer for the scheduler than they fetch
MOVE_GAIN = 0.25  # share of a task's time that a move must gain, to outweigh noisy estimates
JAM_FLOOR, JAM_FACTOR = 0.5, 3.0  # below OVERDUE's, as moving a task that waits is cheaper than a copy

# Rescue
PRICE_ON_IDLE_THREAD = 0.1  # share of a second copy's time to wait first; it runs beside the first
PRICE_ON_BUSY_THREAD = 0.35  # more, as it takes the thread from other work
SAMPLES = 64  # of a kind of work: enough for its quartiles, and soon replaced when it changes
LATE_MARGIN = 1.15  # beyond the spread of its like; a copy that starts too soon is soon cancelled
LATE_FLOOR = 1.0  # as HICCUP: any task on a busy machine may take so long
OVERDUE_FLOOR, OVERDUE_FACTOR = 2.0, 4.0  # against the longest of its like; then even a busy task is stuck
WASTE_SHARE = 0.015  # of all work, for copies that lose; two more of them still keep it under 3%
FORK_ALLOWANCE = 0.2  # that a confined run takes beyond its task, on a busy machine
QUICK_FAILURE = 2.0  # a task that fails so soon is tried twice more, and its error is still prompt
WAITING_THREADS = 0.5  # busy ones that use no CPU time; from here on a task waits, for all we know
MAX_LOST = 2  # attempts for each thread that may give up their slots, since they keep their memory
PAUSE_GRACE = 0.5  # most pauses end sooner, with a spill
MIN_PEERS_DONE = 3  # fewer say too little of what is usual
STORMY_CHANCE = 0.03  # from here on "auto" does not wait for a verdict on a late block's worker
LATE_FACTOR = 1.3  # of a block against its peers, which have the same size and so differ little
HELP_FLOOR, HELP_GAIN = 0.1, 0.15  # what sharing a panel must save, to outweigh noisy estimates
RESTART_FLOOR, RESTART_PRICE = 0.5, 0.25  # to lose before a shuffle restarts, which cannot be undone
SHUFFLE_SLOTS = 4  # of its outputs for a worker at full speed; finer shares would follow noise

# Permits, receipts and digests
MANY_TASKS, SHORT_TASK = 100, 0.025  # a permit costs a round trip, which so many so short would feel
PERMIT_LIFE = 0.5  # an older answer may be from before a freeze; it must be shorter than MIN_LEASE
SMALLEST_RECEIPT, RECEIPT = 500, 16_000  # a writer returns a path or a row of metadata
RECEIPTS_OF_A_LAYER = 16_000_000  # the scheduler keeps each for as long as its result is in memory
DIGEST_BURST = 1.0  # that a worker can save up for Python objects; arrays are always cheap enough

# Fences and leases
MIN_STILL = 0.2  # without a stir before a worker is ended: many of its event loop's ticks
MIN_LEASE = 1.0  # a shorter one would suspend a worker at every hiccup
LEASE_MARGIN, CLOCK_DRIFT = 0.5, 0.05  # for the nanny to suspend its worker, by a clock of its own
LEASE_LINGER = 5.0  # after a write, so that the next one need not wait for a lease
RENEWALS = 4  # in the life of a lease, so that a late one costs nothing
RENEWALS_PER_SECOND = 200  # over the whole cluster, at most: the scheduler has to answer them
RENEWAL_PATIENCE = 2.0, 16.0  # at first and at most; a scheduler that is busy answers in the end
KNOCK_TIMEOUT = 0.5  # a host's kernel accepts a connection at once, whatever its processes do

# Deaths and notice
UNEXPLAINED_DEATHS = 3  # count as one crash: the kernel, too, kills a task that takes all memory
NEARLY_FULL = 0.8  # of its memory limit; a worker that dies with more may have died of that
NOTICE_SHARE = 0.85  # of the notice, for handing over; the rest is for the process to end
HANDOVER_BYTES = 128 * 2**20  # under way from one worker, so that the dearest results arrive first

# Backups
BACKUP_SHARE = 0.03  # of all work, at most
BACKUP_PRICE = 0.02  # of a result's own lineage; less than that, so that a whole step of a job is covered
BACKUP_SECONDS, BACKUP_RATE = 0.002, 300e6  # of CPU time for any backup, and the bytes for a second more
BACKUP_BOOKKEEPING = 0.0005  # of the scheduler's time for each
BACKUP_MEMORY = 0.2  # of the workers' limits
TINY_RESULT = 256_000  # the tasks that code a stripe cost more than a copy's memory is worth
KEPT_RECEIPTS = 64 * 2**20  # on the scheduler, of dear results that have been released
MAX_BURST = 2  # losses at once that are covered; more are recomputed
DISK_RESERVE = 256 * 2**20  # that a shuffle's kept shards leave free, beyond twice their size
KEPT_SHUFFLES = 8  # that stay once they have been read; each costs every heartbeat a row
SHARD_BATCH = 16 * 2**20  # that is fetched at a time

# Parity
SMALL_RECIPE = 16_000  # a larger task carries its data, so a parity saves no transfer by running it
MAX_PARITIES = 3  # under "auto"; so many stragglers in one group are rare
PARITY_GAIN = 0.01  # share of a block's time that a parity must save, to be worth the cluster's CPU
PARITY_OVERHEAD = 0.03  # that its tasks cost the scheduler and the workers, however small
PARITY_LENGTH = (
    1.5  # of a plain block, on the wave of `benchmarks storm`: it also checks and mixes its inputs
)
STRANDED_BLOCKS = 10.0  # the price of waiting for an input that only a straggler has, and nothing can make

# Resident data
EXCUSED_SILENCE = 2.0  # moving blocks is dear, so a worker keeps its place in every plan for so long
LATE_SHARE_FLOOR = 0.03  # below NOISE, because a whole step may take no longer than that
PLAIN_PREFERENCE = 1.1  # decoding has a cost of its own
STAND_IN_LINGER = 30.0  # beyond the need for it, as a straggler may relapse
REFUSAL_STREAK = 5.0  # refusals of the guard that come so close are due to the data, and will recur
SIMILAR_SIZE = 0.8  # of the chunks of a stripe, whose parity is as large as the largest
EMBEDDED_BYTES = 4 * 2**20  # of an operand inside the tasks, which saves a hop and depends on no worker
MIN_BLOCK_BYTES = 2**20  # a smaller block costs less to multiply than to leave out of a step
PROMOTE_AFTER = 3  # uses; encoding costs more than one product saves
PROMOTED_SHARE = 0.5  # of the cluster's work between those uses, so that most of the loop gains
THINNESS = 32  # of the other operand, since every worker gets all of it and the result moves once more
MAX_OPERAND_BYTES = 64 * 2**20  # for the same reason
DECODE_BYTES = 32 * 2**20  # of a result that one worker decodes at a time, so that others share the work

# Work in flight, which bounds memory and what a fault voids
MOST_IN_FLIGHT = 4  # rechunk races for each thread, or repairs for each worker, while they are small
FEWEST_IN_FLIGHT = 2  # races for each thread in any case, so that one fetches while one is joined
RECHUNK_BYTES = 64 * 2**20  # for each thread, beyond those
REPAIR_BYTES = 512 * 2**20  # for each worker, also without a memory limit

# Shares of a worker's memory limit. Dask spills from 0.6 of data, or 0.7 of process memory.
SMALL_STEP = 0.1  # a smaller one needs no room made for it on a calm worker
STEP = 0.15  # for all threads, where the size of a step is ours to choose
CUT_STEP = 0.25  # that one task of a rechunk reads, since Dask cannot spill that meanwhile
STEPS_AT_ONCE = 0.3  # two usual steps
PARITY_STEP = 0.45  # larger, because a smaller step means a narrower stripe, and so more parity to store
CODED_TASK = 0.5  # a parity that needs more would crowd out the plain blocks
PROMOTION_ROOM = 0.45  # of data, with the coded blocks: well below where they are given up
DATA_PRESSURE, PROCESS_PRESSURE = 0.55, 0.65  # they are given up just before Dask would spill
