//go:build !linux

package testbed

import "syscall"

// Only Linux can promise it. Elsewhere a killed test leaves its servers behind.
func dieWithParent(*syscall.SysProcAttr) {}
