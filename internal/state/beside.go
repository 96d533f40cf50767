package state

import "github.com/relay/relay"

// Sharer is a store that can serve another key over its own connection.
type Sharer interface {
	// Share returns the store of another key. The two must not be used at the same time, and only the first is to be closed.
	Share(key string) relay.Store
}

// Beside returns the store of another key, on the connection of the given store if that is a Sharer.
func Beside(store relay.Store, key string, open func(key string) relay.Store) (other relay.Store, closeOther func()) {
	if sharer, can := store.(Sharer); can {
		return sharer.Share(key), func() {}
	}
	other = open(key)
	return other, other.Close
}
