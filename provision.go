package relay

import (
	"context"
	"slices"
	"sync"
)

// Provisioner creates and drops what a source needs in the user's database.
type Provisioner interface {
	// CheckSetup returns what would make Setup fail, and adds to the survey what the source shares
	// with other pipelines. It changes nothing.
	CheckSetup(ctx context.Context, routes []string, survey *Survey) error
	// Setup must be safe to repeat. It calls RecordCreated for each new object. Its advice is for the operator.
	Setup(ctx context.Context, routes []string) (advice []string, err error)
	// SetupSQL is what Setup runs, for those who apply their own migrations.
	SetupSQL(routes []string) string
	// PlanTeardown says what Teardown would drop for these routes, saved checkpoints or replays. It changes nothing.
	PlanTeardown(ctx context.Context, names []string) (TeardownPlan, error)
	// Teardown drops what the source keeps for a name, and reports whether there was any. It must be safe to repeat.
	Teardown(ctx context.Context, name string) (bool, error)
}

// TeardownPlan is what a source keeps for some names.
type TeardownPlan struct {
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

// Object is something that relay creates in a database or a broker, such as a table or a replication slot.
type Object struct {
	Kind string `json:"kind"`
	Name string `json:"name"`
}

func (o Object) String() string { return o.Kind + " " + o.Name }

// Recorder lists the objects that were created under one context, even if later work failed.
type Recorder struct {
	mutex   sync.Mutex
	objects []Object
}

type recorderKey struct{}

// WithRecorder returns a context for which RecordCreated keeps a list.
func WithRecorder(ctx context.Context) (context.Context, *Recorder) {
	recorder := &Recorder{}
	return context.WithValue(ctx, recorderKey{}, recorder), recorder
}

// RecordCreated adds an object to the context's recorder, if it has one. Any goroutine may call it.
func RecordCreated(ctx context.Context, kind, name string) {
	recorder, recording := ctx.Value(recorderKey{}).(*Recorder)
	if !recording {
		return
	}
	recorder.mutex.Lock()
	defer recorder.mutex.Unlock()
	recorder.objects = append(recorder.objects, Object{kind, name})
}

// Objects are in the order of their creation.
func (r *Recorder) Objects() []Object {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return slices.Clone(r.objects)
}
