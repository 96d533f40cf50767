// Package lease makes one instance at a time the leader of a route, and does all of the leader's writing to the store.
//
// A [Candidate] competes for a route's lease. For each term that it wins, it returns a [Writer], which renews the lease,
// stores checkpoints with the renewals, and brings back the operator's notes as a [Control]. [Load] spreads routes over instances.
//
// # Why two leaders do no harm
//
// The store owns the lease, and judges its expiry by its own clock. Each takeover raises the lease's epoch, and each write
// names the epoch. So a deposed leader can never move the checkpoint or change the parked events, however late its write arrives.
//
// A sink does not know the epoch, so the leader has to stop sending by itself. It counts the term from the moment at which it
// asked for the last successful renewal. The store counts from when it handled that request, which is later. The leader also
// gives up the last part of the term, the safety margin. It allows for clocks that run at different rates, and for the time
// between [Writer.MaySend] and the write to the network. So no call starts once another instance can take the lease.
//
// A call that has started may still arrive after a takeover, as may one from a process that froze just after MaySend.
// That call repeats events. It cannot lose one, since the checkpoint has not passed them. With exactly_once it cannot
// commit either: the pending checkpoint has to be stored first, and the new leader's writer fences the old one.
//
// The source is told of a checkpoint only once the store has confirmed it. So it never discards an event that the next leader needs.
//
// # Between terms
//
// A leader whose session has failed keeps the lease through its pause, so that commands see that the route is in use.
// It first leaves a Reserved note, which says that its term will write no more. A standby with the same config may
// then take the lease at once.
package lease
