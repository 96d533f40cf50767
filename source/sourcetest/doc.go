// Package sourcetest has the conformance suites for a [relay.Source] and a [relay.Store], and an in-memory version of each.
//
// The author of a source calls [Run], and the author of a store calls [RunStore]. docs/guides/writing-a-source.md has a complete example.
// [MemorySource] and [MemoryStores] are for tests that need a source or a store and no database.
package sourcetest
