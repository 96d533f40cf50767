package admin

import (
	"context"
	"log/slog"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
)

// storedRoute is one route as its store and its source show it. It connects to the store for each use.
type storedRoute struct {
	config route.Config
	log    *slog.Logger
	// unmatched is why the route's key is not known. While it is set, every use of the store fails with it.
	unmatched error

	// record and pins are as load found them.
	record relay.RouteRecord
	pins   []Pin
	// rangesForReset makes planRange ask for what a reset would send, which can differ from what a replay would.
	rangesForReset bool
}

func (c *Client) newRoute(pipeline spec.Pipeline, settings route.Config) *storedRoute {
	return &storedRoute{config: settings, log: c.log, unmatched: pipeline.Unmatched}
}

// newUnlistedRoute is for a route that need not be in the config, and whose state is in the pipeline's store.
func (c *Client) newUnlistedRoute(pipeline spec.Pipeline, name, key string) *storedRoute {
	return c.newRoute(pipeline, route.Config{Name: name, Key: key, Source: pipeline.Source, LeaseTTL: pipeline.Routes[0].LeaseTTL})
}

// withName returns a route with the same config and store but other state, which is not loaded.
func (r *storedRoute) withName(name, key string) *storedRoute {
	other := &storedRoute{config: r.config, log: r.log, unmatched: r.unmatched}
	other.config.Name = name
	other.config.Key = key
	return other
}

// load reads the route's record and its pins. After an error, record has as much as the store could decode.
func (r *storedRoute) load(ctx context.Context) (err error) {
	if r.record, err = r.loadRecord(ctx, r.config.Key); err != nil {
		return err
	}
	r.pins = PinsIn(r.config.Key, r.record.Notes)
	for i := range r.pins {
		pin := &r.pins[i]
		record, err := r.loadRecord(ctx, pin.key)
		if err != nil {
			return err
		}
		pin.position = record.Position
		pin.generation = record.Generation
		pin.runner = record.Holder
		pin.Command = commandWithName(pin.Command, r.config.Name)
	}
	return nil
}

func (r *storedRoute) history() (relay.History, error) {
	if history := r.config.Source.Features().History; history != nil {
		return history, nil
	}
	return nil, ErrNoHistory
}

func (r *storedRoute) stores() identity.Stores { return r.config.Source.Store }

// withStore calls work with the store of a key: the route's own, or that of one of its pins or logs.
func (r *storedRoute) withStore(key string, work func(relay.Store) error) error {
	if r.unmatched != nil {
		return r.unmatched
	}
	return r.stores().With(key, work)
}

// withConfig calls work with the route's config, whose Store is open until work returns.
func (r *storedRoute) withConfig(work func(route.Config) error) error {
	return r.withStore(r.config.Key, func(store relay.Store) error {
		settings := r.config
		settings.Store = store
		return work(settings)
	})
}

func (r *storedRoute) loadRecord(ctx context.Context, key string) (record relay.RouteRecord, err error) {
	err = r.withStore(key, func(store relay.Store) error {
		record, err = store.Load(ctx)
		return err
	})
	return record, err
}

func (r *storedRoute) dropRecord(ctx context.Context, key string) (dropped bool, err error) {
	err = r.withStore(key, func(store relay.Store) error {
		dropped, err = store.Drop(ctx)
		return err
	})
	return dropped, err
}

func (r *storedRoute) setCheckpoint(ctx context.Context, key string, checkpoint relay.Checkpoint) error {
	return r.withStore(key, func(store relay.Store) error { return resetStore(ctx, store, checkpoint) })
}

// setNote sets a note on the route's own record. The empty value removes it.
func (r *storedRoute) setNote(ctx context.Context, key relay.NoteKey, value string) error {
	return r.withStore(r.config.Key, func(store relay.Store) error { return store.Note(ctx, key, value) })
}
