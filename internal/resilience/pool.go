package resilience

import "sync"

// Pool caps the calls of all routes together. Each member has some slots that
// are its alone. A spare slot goes to the waiting member that has borrowed the
// fewest, and to one that is sending old events only if no other is waiting.
type Pool struct {
	mutex              sync.Mutex
	size               int
	reserved, borrowed int
	used               int
	waiting            map[*Member]struct{}
}

// Member is one route's part in a Pool.
type Member struct {
	// Woken is signalled when a refused Acquire is worth repeating.
	Woken chan struct{}

	pool           *Pool
	reserved, used int
	background     bool
}

// Usage is a Pool's state at one moment.
type Usage struct{ Size, Used, Waiting int }

// NewPool returns a pool with no members.
func NewPool(size int) *Pool { return &Pool{size: size, waiting: map[*Member]struct{}{}} }

// Resize lets the calls that are open finish.
func (p *Pool) Resize(size int) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.size = size
	p.wake()
}

// Usage may be called at any time.
func (p *Pool) Usage() Usage {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return Usage{p.size, p.used, len(p.waiting)}
}

// Join adds a member with no reserve.
func (p *Pool) Join() *Member { return &Member{pool: p, Woken: make(chan struct{}, 1)} }

// borrowed is the number of slots that the member uses beyond its reserve.
func (m *Member) borrowed() int { return max(0, m.used-m.reserved) }

// set changes a member and the pool's totals. The caller must hold the mutex.
func (m *Member) set(reserved, used int) {
	p := m.pool
	p.borrowed -= m.borrowed()
	p.reserved += reserved - m.reserved
	p.used += used - m.used
	m.reserved = reserved
	m.used = used
	p.borrowed += m.borrowed()
	p.wake()
}

func (p *Pool) hasSpare() bool { return p.borrowed < p.size-p.reserved }

// wake tells the first in line, if there is a slot to lend.
func (p *Pool) wake() {
	if first := p.first(); first != nil && p.hasSpare() {
		select {
		case first.Woken <- struct{}{}:
		default:
		}
	}
}

func (p *Pool) first() (first *Member) {
	for member := range p.waiting {
		if first == nil || member.outranks(first) {
			first = member
		}
	}
	return first
}

func (m *Member) outranks(other *Member) bool {
	if m.background != other.background {
		return other.background
	}
	return m.borrowed() < other.borrowed()
}

// Reserve sets how many slots are the member's alone.
func (m *Member) Reserve(slots int) {
	m.pool.mutex.Lock()
	defer m.pool.mutex.Unlock()
	m.set(slots, m.used)
}

// Acquire takes a slot, or else puts the member in line until it succeeds or withdraws.
func (m *Member) Acquire(background bool) bool {
	p := m.pool
	p.mutex.Lock()
	defer p.mutex.Unlock()
	m.background = background
	delete(p.waiting, m)
	first := p.first()
	mayBorrow := p.hasSpare() && (first == nil || !first.outranks(m))
	if m.used >= m.reserved && !mayBorrow {
		p.waiting[m] = struct{}{}
		p.wake()
		return false
	}
	m.set(m.reserved, m.used+1)
	return true
}

// Withdraw takes the member out of the line.
func (m *Member) Withdraw() {
	m.pool.mutex.Lock()
	defer m.pool.mutex.Unlock()
	delete(m.pool.waiting, m)
	m.pool.wake()
}

// Release gives back a slot.
func (m *Member) Release() {
	m.pool.mutex.Lock()
	defer m.pool.mutex.Unlock()
	m.set(m.reserved, m.used-1)
}
