package provision

import "context"

// Remover is a source that keeps something for its routes, saved checkpoints and replays.
type Remover interface {
	// PlanTeardown says what Teardown would drop for one or more names. It changes nothing.
	PlanTeardown(ctx context.Context, names []string) (Removal, error)
	// Teardown drops what the source keeps for a name, and reports whether there was any. It is safe to repeat.
	Teardown(ctx context.Context, name string) (bool, error)
}

// Removal is what a source keeps for some names.
type Removal struct {
	// Store is the same for all sources that keep their routes' state in the same place.
	Store   string
	Objects []Object
	// WALBytes is the most WAL that any of the replication slots keeps.
	WALBytes int64
	// Refusal is why this user could not drop all of it, and the names' stored state, now.
	Refusal error
	// InUse is set while some process is reading one of the objects. That may end in a moment.
	InUse error
}
