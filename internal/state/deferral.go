package state

// Deferrals tells deferred events from parked ones. It takes memory for each aggregate.
type Deferrals map[string]bool

// Deferred must be given each of a route's stored events, in order.
func (d Deferrals) Deferred(summary Summary) bool {
	deferred, known := d[summary.Aggregate]
	if !known {
		deferred = summary.Deferred != nil
		d[summary.Aggregate] = deferred
	}
	return deferred
}
