//! Disjoint ranges in order, of which the first that is long enough is found in logarithmic time.
//!
//! It is an AVL tree in which each node knows the longest range beneath it.

use std::ops::Range;

/// The index of the node that stands for no subtree.
const NIL: u32 = 0;

#[derive(Clone, Copy, Default)]
struct Node {
    start: u64,
    end: u64,
    longest: u64,
    children: [u32; 2],
    height: u8,
}

#[derive(Clone, Default)]
pub(super) struct Tree {
    nodes: Vec<Node>,
    vacant: Vec<u32>,
    root: u32,
    #[cfg(test)]
    pub(super) visits: std::cell::Cell<usize>,
}

impl Tree {
    #[inline(always)]
    fn node(&self, at: u32) -> Node {
        #[cfg(test)]
        self.visits.set(self.visits.get() + 1);
        self.nodes.get(at as usize).copied().unwrap_or_default()
    }

    /// The first range that ends after `after` and has at least `len`, which is not zero.
    pub(super) fn first(&self, after: u64, len: u64) -> Option<Range<u64>> {
        self.first_under(self.root, after, len)
    }

    fn first_under(&self, at: u32, after: u64, len: u64) -> Option<Range<u64>> {
        let Node { start, end, longest, children: [left, right], .. } = self.node(at);
        if longest < len {
            return None;
        }
        let here =
            || self.first_under(left, after, len).or((end - start >= len).then_some(start..end));
        (end > after).then(here).flatten().or_else(|| self.first_under(right, after, len))
    }

    pub(super) fn insert(&mut self, Range { start, end }: Range<u64>) {
        if self.nodes.is_empty() {
            self.nodes.push(Node::default());
        }
        let new = self.vacant.pop().unwrap_or_else(|| {
            self.nodes.push(Node::default());
            self.nodes.len() as u32 - 1
        });
        self.nodes[new as usize] =
            Node { start, end, longest: end - start, children: [NIL; 2], height: 1 };
        self.root = self.insert_under(self.root, new, start);
    }

    fn insert_under(&mut self, at: u32, new: u32, start: u64) -> u32 {
        if at == NIL {
            return new;
        }
        let node = self.node(at);
        let side = usize::from(start > node.start);
        let child = self.insert_under(node.children[side], new, start);
        self.balance(at, side, child)
    }

    /// Removes the range that has this `start`.
    pub(super) fn remove(&mut self, start: u64) {
        self.root = self.remove_under(self.root, start);
    }

    fn remove_under(&mut self, at: u32, start: u64) -> u32 {
        assert!(at != NIL, "the range is in the tree");
        let node = self.node(at);
        let (side, start) = match node.children {
            _ if start != node.start => (usize::from(start > node.start), start),
            [NIL, only] | [only, NIL] => {
                self.vacant.push(at);
                return only;
            }
            // The next range moves here, and its own node goes.
            [_, right] => {
                let next = self.first_under(right, 0, 1).expect("there is a subtree");
                (self.nodes[at as usize].start, self.nodes[at as usize].end) =
                    (next.start, next.end);
                (1, next.start)
            }
        };
        let child = self.remove_under(node.children[side], start);
        self.balance(at, side, child)
    }

    fn set_child(&mut self, at: u32, side: usize, child: u32) {
        let other = self.node(self.node(at).children[1 - side]);
        let (new, node) = (self.node(child), &mut self.nodes[at as usize]);
        node.children[side] = child;
        node.height = 1 + new.height.max(other.height);
        node.longest = (node.end - node.start).max(new.longest).max(other.longest);
    }

    /// The side that is higher by more than `slack`, if either is.
    fn heavy_side(&self, at: u32, slack: u8) -> Option<usize> {
        let [left, right] = self.node(at).children.map(|child| self.node(child).height);
        (left.abs_diff(right) > slack).then_some(usize::from(right > left))
    }

    /// Lifts the child on `side` into the place of `at`.
    fn rotate(&mut self, at: u32, side: usize) -> u32 {
        let child = self.node(at).children[side];
        self.set_child(at, side, self.node(child).children[1 - side]);
        self.set_child(child, 1 - side, at);
        child
    }

    /// Gives `at` a new child, and returns what then stands in its place.
    fn balance(&mut self, at: u32, side: usize, child: u32) -> u32 {
        self.set_child(at, side, child);
        let Some(side) = self.heavy_side(at, 1) else { return at };
        let child = self.node(at).children[side];
        if self.heavy_side(child, 0) == Some(1 - side) {
            let lifted = self.rotate(child, 1 - side);
            self.set_child(at, side, lifted);
        }
        self.rotate(at, side)
    }
}
