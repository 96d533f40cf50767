// Package provision is how `relay init` and `relay teardown` learn what a source needs, creates and drops.
package provision

import (
	"context"
	"slices"
	"sync"
)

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

// WithRecorder returns a context for which Created keeps a list.
func WithRecorder(ctx context.Context) (context.Context, *Recorder) {
	recorder := &Recorder{}
	return context.WithValue(ctx, recorderKey{}, recorder), recorder
}

// Created adds an object to the context's recorder, if it has one. Any goroutine may call it.
func Created(ctx context.Context, kind, name string) {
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
